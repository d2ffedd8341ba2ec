"""Elementwise expressions, written once and interpreted by NumPy and by every back end."""
