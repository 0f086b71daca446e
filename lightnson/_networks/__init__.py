"""The networks that read x, and their optimizer."""
