"""Model files and pickles, and the upgrade of those that older releases wrote."""
