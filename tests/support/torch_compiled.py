"""Compiles functions and modules, and compares them with eager mode."""

import logging
from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from upfold.backends.cpu import Program
from upfold.integrations.torch import backend


class Net(nn.Module):
    """`function(self, *inputs)`, with `parts` as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomized(model):
    """In evaluation mode, with no normalization left at its neutral start."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith(("weight", "running_mean", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            tensor.uniform_(-0.5, 0.5)
    return model.eval()


def compile_with_upfold(model, **keywords):
    return torch.compile(model, backend=backend, fullgraph=True, **keywords)


def counting_runs(function, *inputs):
    """The result, and how many of upfold's programs ran."""
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        return function(*inputs), sum(not call.kwargs for call in run.call_args_list)


def assert_same(actual, expected, tolerance=2e-5):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype, got.requires_grad) == (wanted.shape, wanted.dtype, wanted.requires_grad)
        assert got.stride() == wanted.stride()
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def check(model, *inputs, regions=1, compiled=None):
    """Also checks that inputs end up as in eager mode."""
    given = deepcopy(inputs)
    actual, runs = counting_runs(compile_with_upfold(model) if compiled is None else compiled, *given)
    own = deepcopy(inputs)
    assert_same(actual, model(*own))
    assert_same(*([it for it in values if isinstance(it, torch.Tensor)] for values in (given, own)))
    assert runs == regions, runs
    return actual


def check_whole(model, *inputs, compiled=None):
    """As `check`, and no node but views and sizes may stay in PyTorch."""
    with mock.patch.object(logging.getLogger("upfold.torch"), "debug") as refusals:
        result = check(model, *inputs, compiled=compiled)
    assert not refusals.call_args_list, refusals.call_args_list
    return result


@pytest.fixture(autouse=True)
def fresh_inference():
    """For the modules that import it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
