"""Operators that are short functions over the primitives, and so run on every back end."""
