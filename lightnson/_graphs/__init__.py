"""Directed graphs over the outputs, learning one from data, and a node's kernel mixture."""
