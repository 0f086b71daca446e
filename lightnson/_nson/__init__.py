"""`NSON`: distributions over continuous outputs."""
