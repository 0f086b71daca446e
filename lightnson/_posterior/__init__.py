"""Queries on p(y | x)."""
