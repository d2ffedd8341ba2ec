"""Frozen operator descriptions: what is computed, checked without data.

Shapes are always (batch, channels, *spatial) here. How a tensor lies in memory is a back end's business.
"""
