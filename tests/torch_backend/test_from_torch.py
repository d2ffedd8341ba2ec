"""A module as a model: its values, its arguments, and what it is refused for."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from test_torch_operators import NETWORKS
from test_torch_sequences import MODELS
from test_torch_spellings import CASES
from torch import nn
from torch.nn import functional as F
from torch_compiled import Net, fresh_inference, randomized  # noqa: F401
from torch_exported import assert_close, check

import upfold


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name):
    module, shape = NETWORKS[name]()
    check(randomized(module), shape, (*shape[:2], *(n + 4 for n in shape[2:])))


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    module = Net(lambda net, x: CASES[name](net.conv(x)), conv=nn.Conv2d(8, 8, 3, padding=1))
    # PyTorch's `linspace` and `affine_grid` take no free sizes.
    check(module, (3, 8, 9, 7), (4, 8, 9, 7) if name in ("positions", "sampling") else (4, 8, 13, 11))


@pytest.mark.parametrize("name", MODELS)
def test_sequences(name):
    check(randomized(MODELS[name]()), (3, 70, 32), (1, 41, 32), (4, 50, 32))


def test_positions_that_are_outputs_are_not_dropped():
    with pytest.raises(upfold.Error, match="adaptive_max_pool2d"):
        upfold.from_torch(nn.AdaptiveMaxPool2d(2, return_indices=True), torch.randn(2, 3, 6, 6))


def test_the_parts_of_a_permuted_tensor_with_many_axes_share_one_copy():
    def attend(net, x):
        q, k, v = net.linear(x).unflatten(3, (3, 2, 5)).permute(3, 0, 1, 4, 2, 5)
        return (q @ k.mT).softmax(-1) @ v

    model = check(Net(attend, linear=nn.Linear(10, 30)), (2, 7, 16, 10))
    steps = model.profile({model.inputs[0].name: np.ones((2, 7, 16, 10), np.float32)}, repeats=1)
    assert sum(step.shape == (3, 14, 2, 16, 5) for step, _ in steps) <= 1


def test_weights_that_each_call_merges():
    def merged(net, x):
        net.merged.weight.data = net.first.weight.data + net.second.weight.detach()
        return net.merged(x)

    check(
        Net(merged, **{name: nn.Conv1d(4, 4, 3) for name in ("merged", "first", "second")}),
        (2, 4, 9),
        (1, 4, 30),
    )


def test_a_module_in_half_precision_runs_in_float32():
    module, x = nn.Conv1d(4, 4, 3).bfloat16(), torch.randn(2, 4, 9)
    model = upfold.from_torch(module, x.bfloat16())
    assert module.weight.dtype == torch.bfloat16
    assert_close(model(x.numpy()), module.float()(x))


def filtered(net, x, **options):
    z = torch.stft(x, 32, 8, window=net.window, return_complex=True, **options)
    mask = net.conv(z.abs()).sigmoid()
    z = (
        torch.polar(z.abs() * mask, z.angle())
        + z.transpose(1, 2).conj().transpose(1, 2) * (mask * 1j).exp() / 2
    )
    z = torch.view_as_complex(torch.view_as_real(z) * 2) - torch.cat([z[:, 1:], z[:, :1]], 1) / (mask + 1j)
    return torch.istft(z, 32, 8, window=net.window, length=x.shape[1] if options else None, **options)


@pytest.mark.parametrize("options", [{}, {"normalized": True, "win_length": 27}])
def test_spectra(options):
    window = nn.Buffer(torch.hann_window(options.get("win_length", 32)))
    module = Net(partial(filtered, **options), conv=nn.Conv1d(17, 17, 3, padding=1), window=window)
    model, x = check(module, (1, 200), (3, 77)), torch.randn(1, 131)
    stream = model.stream()
    assert_close(
        np.concatenate([*map(stream.push, np.split(x.numpy(), [3, 50], 1)), stream.flush()], 1), module(x)
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.memory = nn.Embedding(9, 8), nn.LSTM(8, 6, 2, batch_first=True)

    def forward(self, tokens, state, gain):
        y, state = self.memory(self.table(tokens), state)
        return {"tags": y * gain, "state": state, "loss": None}


def test_nested_arguments_are_named_and_others_are_constants():
    module, state = Tagger(), (torch.randn(2, 3, 6), torch.randn(2, 3, 6))
    model = upfold.from_torch(module, np.zeros((3, 4), np.int64), state, 0.5)
    assert [info.name for info in model.inputs] == ["tokens", "state_0", "state_1"]
    assert [info.name for info in model.outputs] == ["tags", "state_0", "state_1"]
    tokens = torch.randint(9, (3, 11))
    expected = module(tokens, state, 0.5)
    assert_close(model(tokens, *state), (expected["tags"], expected["state"]))


def test_it_streams_and_keeps_its_own_weights_in_a_pickle(tmp_path):
    def enhance(net, x):
        return net.memory(net.conv(F.pad(x, (2, 0))).mT)[0].mT

    module = Net(enhance, conv=nn.Conv1d(4, 8, 3), memory=nn.GRU(8, 8, batch_first=True))
    model, x = upfold.from_torch(module, torch.randn(1, 4, 10)), torch.randn(1, 4, 23)
    expected = module(x)
    module.conv.weight.zero_()
    stream = model.stream()
    pieces = [*map(stream.push, np.split(x.numpy(), [1, 2, 9], 2)), stream.flush()]
    assert_close(np.concatenate(pieces, 2), expected)
    (tmp_path / "model").write_bytes(pickle.dumps((model, x.numpy(), expected.numpy())))
    script = """
import pickle, sys, numpy
model, x, y = pickle.load(open("model", "rb"))
assert numpy.allclose(model(x), y, atol=1e-5) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def counts(net, x):
    net.calls += 1
    return x * net.calls


def replaces(net, x):
    net.calls = net.calls + 1
    return x * net.calls


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (torch.relu, [torch.ones(2)], "must be a torch.nn.Module"),
        (nn.ReLU(), [], "does not take these example inputs"),
        (nn.Linear(2, 2).double(), [torch.ones(2)], "'weight' is of torch.float64"),
        (nn.Linear(3, 3), [torch.ones(2, 4)], "cannot trace"),
        (nn.Sequential(nn.Dropout()), [torch.ones(2, 4)], r"node '0/dropout'.*eval\(\)"),
        (Net(lambda net, x: x if x.sum() > 0 else -x), [torch.ones(2)], "cannot trace"),
        (Net(lambda net, x: torch.linalg.inv(x)), [torch.ones(2, 2)], "linalg_inv"),
        (Net(counts, calls=nn.Buffer(torch.zeros(1))), [torch.ones(2)], "changes the buffer 'calls'"),
        (Net(replaces, calls=nn.Buffer(torch.zeros(1))), [torch.ones(2)], "changes the buffer 'calls'"),
    ],
)
def test_refusals(module, inputs, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.from_torch(module, *inputs)
