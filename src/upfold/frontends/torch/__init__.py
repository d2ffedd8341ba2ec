"""Turns nodes of a graph that `torch.compile` has traced into upfold's graph."""

from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.operators import convert

__all__ = ["Builder", "convert"]
