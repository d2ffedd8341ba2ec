"""A whole module as one graph, through `torch.export`."""

from upfold.frontends.torch.export.importer import import_module
from upfold.frontends.torch.export.retrace import retracing

__all__ = ["import_module", "retracing"]
