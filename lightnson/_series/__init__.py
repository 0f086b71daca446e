"""Cutting series into the rows of a forecast."""
