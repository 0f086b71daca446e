"""Discrete structured outputs: factor graphs and their inference."""
