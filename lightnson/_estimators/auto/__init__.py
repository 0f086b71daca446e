"""What "auto" decides: which members to train, for how long, and with what weight."""
