"""How good the default answers are, subject by subject."""
