"""Kernel generators. Each computes one box of its output, and knows no sizes until it runs."""
