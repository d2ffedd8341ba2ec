"""Runs executables through PyOpenCL."""
