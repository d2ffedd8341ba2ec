"""PyTorch's tensors on a GPU, or else the CPU's in their place, on the stand-in for CUDA's driver."""

import logging
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from upfold.backends.gpu.drivers.cuda.plan import Plan
from upfold.integrations.torch import compiler, region
from upfold.integrations.torch.cuda_region import CudaRegion


@contextmanager
def _posing_as_cuda():
    from cuda_stand_in import standing_in

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    with (
        standing_in(lazy=False) as cuda,
        mock.patch.multiple(torch.Tensor, is_cuda=property(lambda tensor: True), get_device=lambda tensor: 0),
        mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", empty),
        mock.patch.object(torch._C, "_cuda_getDevice", lambda: 0, create=True),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True),
        mock.patch.object(compiler, "_kind_of_region", lambda stretch: CudaRegion),
        mock.patch.object(region, "device_of", lambda node: torch.device("cpu", 0)),
    ):
        cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(0))  # as PyTorch does
        yield


@pytest.fixture
def device(request):
    """What PyTorch calls the device of such tensors."""
    if request.config.getoption("--cuda"):
        yield "cuda"
    else:
        with _posing_as_cuda():
            yield "cpu"


@pytest.fixture
def cheap_hand_overs():
    """So that tiny modules run in upfold."""
    with mock.patch.object(CudaRegion, "host", return_value=replace(CudaRegion.host(), hand_over=20e-6)):
        yield


def counting_runs(function, *inputs):
    """The result, and how many plans ran."""
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        return function(*inputs), run.call_count


def check_whole(compiled, model, *inputs, tolerance, runs=1):
    """Against eager mode. No node but views and sizes may stay in PyTorch."""
    with mock.patch.object(logging.getLogger("upfold.torch"), "debug") as refusals:
        actual, ran = counting_runs(compiled, *inputs)
    assert not refusals.call_args_list and ran == runs, (refusals.call_args_list, ran)
    for got, wanted in zip(tree_leaves(actual), tree_leaves(model(*inputs)), strict=True):
        assert (got.shape, got.stride(), got.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()
    return actual
