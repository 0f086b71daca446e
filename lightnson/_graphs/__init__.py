"""Directed graphs over the outputs, and learning one from data."""
