"""Chooses the kernels for each node, and packs their weights."""
