"""Meshwright: an automatic parallelisation compiler for PyTorch."""
