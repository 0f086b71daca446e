"""The Gaussian process from which some members start, and which tells how unfamiliar a row is."""
