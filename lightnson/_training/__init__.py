"""Fit the members: the data, a linear start, the training loop, and what "auto" decides."""
