"""Chooses the kernels for each node."""
