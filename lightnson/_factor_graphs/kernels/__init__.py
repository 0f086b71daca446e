"""Numba kernels for factor graphs. They run on the CPU, outside the backends' protocol.

Everything is an energy: lower is better, and infinity forbids. With `soft`, a minimum is replaced
by -log Σ exp(-E), which turns each routine for the best labeling into one for marginals.
"""
