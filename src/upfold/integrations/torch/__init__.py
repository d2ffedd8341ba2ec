"""The back end of `torch.compile(model, backend="upfold")`."""

from upfold.integrations.torch.compiler import backend

__all__ = ["backend"]
