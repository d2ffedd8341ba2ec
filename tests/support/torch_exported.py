"""Makes models of modules, and compares them with eager mode."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import upfold


def assert_close(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        wanted = wanted.numpy()
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert np.linalg.norm(got.astype(float) - wanted) <= 2e-5 * np.linalg.norm(wanted.astype(float))


def check(module, *shapes):
    """Imports it at the first shape, and runs it at all."""
    model = upfold.from_torch(module, torch.randn(shapes[0]))
    for x in map(torch.randn, shapes):
        assert_close(model(x.numpy()), module(x.clone()))
    return model
