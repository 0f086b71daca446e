"""`CRF` and `LogLinear`, which learn the energies of factor graphs from examples.

A file that is named after neither serves both.
"""
