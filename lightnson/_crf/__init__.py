"""Conditional random fields: learn the energies of a factor graph from examples."""
