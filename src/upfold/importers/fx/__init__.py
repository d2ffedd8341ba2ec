"""Turns nodes of a graph that `torch.compile` has traced into upfold's graph."""

from upfold.importers.fx.builder import Builder
from upfold.importers.fx.operators import convert

__all__ = ["Builder", "convert"]
