"""Runs a model piece by piece, with the results of a whole run: streams along one axis, and tiles."""
