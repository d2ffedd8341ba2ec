"""Layers and functions take PyTorch's tensors and return them."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import assert_same, fresh_inference  # noqa: F401

import upfold
from upfold.backends.cpu import Program


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_tensor_is_read_where_it_lies(memory_format):
    module, x = (
        nn.ConvTranspose2d(8, 4, 4, 2, 1),
        torch.randn(2, 8, 9, 7).contiguous(memory_format=memory_format),
    )
    layer = upfold.ConvTranspose(module.weight, module.bias, stride=2, padding=1)
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        assert_same(layer(x), module(x))
    assert run.call_args.args[1][0].ctypes.data == x.data_ptr()
    assert isinstance(layer(x.numpy()), np.ndarray)


def test_functions_see_changed_parameters():
    module, x = nn.Conv1d(8, 4, 3), torch.randn(2, 8, 18)[..., ::2]
    for _ in range(2):
        module.weight.data.mul_(2)
        assert_same(upfold.conv(x, module.weight, module.bias), module(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_the_type_is_kept(dtype):
    x = torch.arange(24).reshape(1, 2, 3, 4).to(dtype)
    assert_same(upfold.upsample(x, 2), F.interpolate(x, scale_factor=2), tolerance=0)


def test_out_may_be_a_tensor_and_autograd_learns_of_the_write():
    x, out = torch.randn(1, 2, 3, 4), torch.empty(1, 2, 6, 8)
    assert upfold.upsample(x, 2, out=out) is out
    assert torch.equal(out, F.interpolate(x, scale_factor=2))
    assert out._version == 1


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 2, 3, requires_grad=True), "requires gradients"),
        (torch.ones(1, 2, 3, device="meta"), "must be on the CPU"),
        (torch.ones(1, 2, 3, dtype=torch.bfloat16), "a type that NumPy has"),
        (torch.ones(1, 2, 3).to_sparse(), "must be a dense tensor"),
    ],
)
def test_refusals(x, message):
    with torch.enable_grad(), pytest.raises(upfold.Error, match=message):
        upfold.upsample(x, 2)


@pytest.mark.parametrize("step", [1, 2])
def test_out_is_filled_where_numpy_takes_tensors_as_read_only(step):
    def read_only(tensor, from_dlpack=np.from_dlpack):  # as NumPy 2.0 does
        view = from_dlpack(tensor)
        view.flags.writeable = False
        return view

    x, out = torch.randn(1, 2, 3, 4), torch.zeros(1, 3, 6, 8 * step)[:, 1:, :, ::step]
    with mock.patch.object(np, "from_dlpack", read_only):
        upfold.upsample(x, 2, out=out)
    assert torch.equal(out, F.interpolate(x, scale_factor=2))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(1, 2, 6, dtype=torch.complex64).conj().imag, "lazily negated"),
        (torch.zeros(1, 1, 6).expand(1, 2, 6), "expanded"),
    ],
)
def test_an_out_that_could_not_hold_the_result_is_refused(out, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.upsample(torch.ones(1, 2, 3), 2, out=out)
