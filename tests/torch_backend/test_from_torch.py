"""A module as a model: its values, its free sizes, and what it is refused for."""

import logging
import math
import numbers
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from logging.handlers import BufferingHandler
from unittest import mock

import dask.array
import numpy as np
import pytest
import torch
from test_torch_operators import NETWORKS
from test_torch_sequences import MODELS
from test_torch_spellings import CASES
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch_compiled import Net, fresh_inference, randomized  # noqa: F401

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


def test_a_batch_of_one_is_free_where_the_module_allows():
    conv = nn.Conv2d(3, 4, 3)
    assert check(conv, (1, 3, 8, 8), (5, 3, 3, 9)).inputs[0].shape == (None, 3, None, None)
    for function in (
        lambda net, x: net.conv(x if x.shape[0] == 1 else -x),
        lambda net, x: net.conv(x).squeeze(0),
        lambda net, x: net.conv(x).view(1, 4, 36),
    ):
        assert check(Net(function, conv=conv), (1, 3, 8, 8)).inputs[0].shape[0] == 1


def test_what_needs_a_fixed_size_fixes_no_more_than_it_must(caplog):
    attention = Net(lambda net, x: F.scaled_dot_product_attention(x, x, x))
    assert check(attention, (1, 9, 8), (2, 5, 8)).inputs[0].shape == (None, None, 8)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert check(nn.AdaptiveAvgPool2d(20), (2, 3, 40, 40)).inputs[0].shape == (2, 3, 40, 40)
    assert "takes only the sizes of the example" in caplog.text


def test_sizes_that_take_another_branch_are_refused():
    module = Net(lambda net, x: net.conv(x if x.shape[2] > 10 else -x), conv=nn.Conv1d(2, 2, 1))
    model = check(module, (2, 2, 20), (2, 2, 11))
    with pytest.raises(upfold.Error, match=r"another way at test_from_torch\.py"):
        model(np.ones((2, 2, 10), np.float32))


@pytest.mark.parametrize(
    "factor", [lambda n: max(n, 10, 3), lambda n: min(20 / n, 2), lambda n: math.pow(2, n - 10)]
)
def test_branches_inside_pythons_own_functions_count(factor):
    model = check(Net(lambda net, x: x * factor(x.shape[1])), (2, 12), (3, 15))
    with pytest.raises(upfold.Error, match="another way at a m"):
        model(np.ones((2, 5), np.float32))


def matched(n):
    match n:
        case int():
            return True
    return False


@pytest.mark.parametrize(
    "is_plain",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n // 2, tuple | numbers.Integral),
        lambda n: isinstance(n / 2, float) and not isinstance(n / 2, int),
        lambda n: isinstance(n > 2, bool),
        matched,
    ],
)
def test_a_free_size_is_a_plain_number_to_the_module(is_plain):
    check(Net(lambda net, x: x * 2 if is_plain(x.shape[1]) else -x), (2, 5), (3, 8))
    assert "__getattribute__" not in vars(torch.SymInt)


MAY_COPY = {
    "a transpose": lambda y: y.mT.contiguous(),
    "a crop": lambda y: y[..., :4].contiguous(),
    "a channel": lambda y: y[:, 0].contiguous(),
    "a reshape": lambda y: y.mT.reshape(y.shape[0], -1),
    "a reshaped crop": lambda y: y[:, :2].flatten(0, 1),
    "a ravel": lambda y: y[..., 0].ravel(),
    "two in a row": lambda y: y[:, :2].contiguous().mT.flatten(1),
    "a view": lambda y: y.contiguous().flatten(1),
    "channels last": lambda y: y[..., None].contiguous(memory_format=torch.channels_last),
    "a conversion": lambda y: y[..., None].to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("first", [(2, 3, 6), (1, 3, 4), (2, 3, 1)])
@pytest.mark.parametrize("to_source", [False, True])
@pytest.mark.parametrize("name", MAY_COPY)
def test_a_write_to_what_is_copied_only_at_some_sizes(name, to_source, first):
    def forward(net, x):
        z = MAY_COPY[name](y := x * 2)
        (y if to_source else z).add_(1)
        return z * 1, y * 1

    model = check(module := Net(forward), first)
    for x in map(torch.randn, [(2, 3, 6), (1, 3, 6), (2, 3, 4), (2, 1, 5), (2, 2, 5), (3, 3, 1), (1, 1, 1)]):
        with suppress(upfold.Error):
            assert_close(model(x.numpy()), module(x))


def test_only_sizes_at_which_a_copy_shows_are_refused():
    def forward(net, x, rereads):
        z = x.mT.contiguous().relu_()
        return z + x.mT if rereads else z

    check(Net(partial(forward, rereads=False)), (2, 3, 6), (2, 1, 6))
    model = check(Net(partial(forward, rereads=True)), (2, 3, 6), (1, 2, 9))
    with pytest.raises(upfold.Error, match=r"contiguous\(\) would share"):
        model(np.ones((2, 1, 6), np.float32))


def written(function, to_source, rereads=True):
    def forward(net, x):
        z = function(y := x * 2)
        (y if to_source else z).add_(1)
        return (z * 1, y * 1) if rereads else z * y.shape[0]

    return Net(forward)


FOLLOWED = {
    "one of several results": lambda y: y.max(1)[0],
    "columns": lambda y: y.hsplit(2)[1],
    "depths": lambda y: y.dsplit([1, 4])[1],
    "a dropout": lambda y: nn.Dropout().eval()(y),
    "a dropout of nothing": lambda y: torch.dropout(y[..., :4], 0.0, True),
    "a dropout of channels": lambda y: nn.Dropout1d().eval()(y),
    "a shuffle of one group": lambda y: F.channel_shuffle(y, 1),
}
OTHER_VIEWS = {
    "einsum": lambda y: torch.einsum("bct->btc", y),
    "narrow": lambda y: y.narrow(2, 1, 2).mT,
    "movedim": lambda y: y.mT.movedim(0, 2),
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y[0] * 1, y[:])[1],
}


@pytest.mark.parametrize("to_source", [False, True])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_write_shows_where_eager_mode_shares_memory(name, to_source):
    check(written(FOLLOWED[name], to_source), (2, 4, 6), (3, 4, 6))


@pytest.mark.parametrize("name", OTHER_VIEWS)
def test_a_write_through_other_views_is_refused_only_if_their_source_is_read(name):
    check(written(OTHER_VIEWS[name], to_source=True), (2, 4, 6), (3, 4, 6))
    check(written(OTHER_VIEWS[name], to_source=False, rereads=False), (2, 4, 6), (3, 4, 6))
    with pytest.raises(upfold.Error, match=f"a write through the result of aten.{name}"):
        check(written(OTHER_VIEWS[name], to_source=False), (2, 4, 6))


@pytest.mark.parametrize("view", [lambda y: y.unfold(2, 3, 1), lambda y: y[:1].expand(3, -1, -1)])
def test_a_write_to_a_view_that_overlaps_itself_is_refused(view):
    def forward(net, x):
        (z := view(x * 2))[0, :, 0].zero_()
        return z * 1

    with pytest.raises(upfold.Error, match="a write through"):
        check(Net(forward), (2, 4, 6))


def test_rounding_a_size_to_tens_fixes_it():
    assert check(Net(lambda net, x: x * round(x.shape[1], -1)), (2, 26), (3, 26)).inputs[0].shape == (
        None,
        26,
    )


def test_a_squeeze_counts_even_if_only_its_shape_is_read():
    model = check(Net(lambda net, x: x * x.squeeze().ndim), (2, 3), (4, 2))
    with pytest.raises(upfold.Error, match="would squeeze"):
        model(np.ones((2, 1), np.float32))


def pads_if_it_must(net, x):
    height, width = x.shape[2:]
    if height % 4 or width % 4:
        x = F.pad(x, (0, -width % 4, 0, -height % 4), value=1.0)
    return net.up(net.down(x))[..., : 2 * height, : 2 * width]


def pads_by_numbers(net, x):
    height, width = map(int, x.shape[2:])
    return net.up(net.down(F.pad(x, (0, -width % 4, 0, -height % 4))))[..., : 2 * height, : 2 * width]


def upscaler(function):
    return Net(function, down=nn.Conv2d(3, 4, 6, 4, 1), up=nn.ConvTranspose2d(4, 3, 8, 8))


@pytest.mark.parametrize("first", [(16, 24), (17, 22)])
@pytest.mark.parametrize(
    "function",
    [
        pads_if_it_must,
        pads_by_numbers,
        lambda net, x: net.down(x if x.shape[2] > 20 else -x),
        lambda net, x: net.down(x if x.shape[2] + 8 == x.shape[3] else -x),
    ],
)
def test_tiles_go_the_way_that_the_module_goes(function, first):
    module = upscaler(function)
    model = upfold.from_torch(module, torch.randn(1, 3, *first))
    pictures = [torch.randn(1, 3, *shape) for shape in ((40, 48), (41, 47), (40, 45), (18, 31))]
    expected = list(map(module, pictures))
    module.down.weight.zero_()
    for x, y in zip(pictures, expected, strict=True):
        assert_close(model.map_tiles(x.numpy(), tile=16), y)


def test_tiles_trace_each_way_once_and_read_nothing_for_it(caplog):
    model = upfold.from_torch(upscaler(pads_if_it_must), torch.randn(1, 3, 16, 16))
    caplog.set_level("INFO", "upfold.torch")
    huge = dask.array.zeros((1, 3, 400_001, 400_001), dtype=np.float32, chunks=100_000)
    assert model.map_tiles(huge, tile=100_000).shape == (1, 3, 800_002, 800_002)
    assert model.map_tiles(np.ones((1, 3, 19, 21), np.float32)).shape == (1, 3, 38, 42)
    assert caplog.text.count("traced again") == 1


def test_threads_may_trace_at_once():
    modules, x = [upscaler(pads_if_it_must) for _ in range(3)], torch.randn(1, 3, 21, 21)
    models = [upfold.from_torch(module, torch.randn(1, 3, 16, 16)) for module in modules]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda model: model.map_tiles(x.numpy()), models))
    assert_close(results, [module(x) for module in modules])


def test_a_pickle_refuses_tiles_that_would_need_another_trace():
    model, x = (
        upfold.from_torch(upscaler(pads_if_it_must), torch.randn(1, 3, 16, 16)),
        torch.ones(1, 3, 21, 21),
    )
    y = model.map_tiles(x.numpy())
    copy = pickle.loads(pickle.dumps(model))
    with pytest.raises(upfold.Error, match=r"another way at .* an example of these sizes\. With overlap="):
        copy.map_tiles(x.numpy())
    assert copy.map_tiles(x.numpy(), tile=16, overlap=4).shape == y.shape


@pytest.mark.parametrize("asserts", [False, True])
def test_tiles_pad_what_the_module_itself_refuses(asserts):
    def forward(net, x):
        if asserts and not x.shape[2] % 4 == x.shape[3] % 4 == 0:
            raise AssertionError  # pytest would give an `assert` a message
        return x + F.avg_pool2d(net.up(net.down(x)), 2)

    module, x = upscaler(forward), torch.randn(1, 3, 21, 30)
    model = upfold.from_torch(module, torch.randn(1, 3, 16, 24))
    assert_close(model.map_tiles(x.numpy(), tile=8), module(F.pad(x, (0, 2, 0, 3), "reflect"))[..., :21, :30])


def test_a_trace_that_fails_on_the_way_logs_nothing():
    module = upscaler(lambda net, x: x + F.avg_pool2d(net.up(net.down(x)), 2) / int(x.shape[2]))
    model, log = upfold.from_torch(module, torch.randn(1, 3, 16, 24)), BufferingHandler(100)
    with mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [log]):
        assert model.map_tiles(np.ones((1, 3, 21, 30), np.float32)).shape == (1, 3, 21, 30)
    assert not log.buffer


def test_tiles_say_why_the_other_way_cannot_be_taken():
    module = upscaler(lambda net, x: net.down(x.median(0, True)[0] if x.shape[2] % 4 else x))
    with pytest.raises(upfold.Error, match=r"shape \(1, 3, 21, 24\), upfold cannot run .*median"):
        upfold.from_torch(module, torch.randn(1, 3, 16, 24)).map_tiles(np.ones((1, 3, 21, 24), np.float32))


def test_a_stream_refuses_what_would_go_another_way():
    def forward(net, x):
        return net.conv(F.pad(x, (0, -x.shape[2] % 4), value=1.0) if x.shape[2] % 4 or x.shape[0] > 2 else x)

    module, x = Net(forward, conv=nn.Conv1d(2, 2, 4, 4)), torch.randn(1, 2, 24)
    model = upfold.from_torch(module, torch.randn(1, 2, 16))
    stream = model.stream()
    assert_close(np.concatenate([stream.push(x.numpy()), stream.flush()], 2), module(x))
    stream.push(x[..., :22].numpy())
    with pytest.raises(upfold.Error, match="another way"):
        stream.flush()
    with pytest.raises(upfold.Error, match="another way"):
        model.stream().push(np.ones((3, 2, 8), np.float32))


def test_positions_that_are_outputs_are_not_dropped():
    with pytest.raises(upfold.Error, match="adaptive_max_pool2d"):
        upfold.from_torch(nn.AdaptiveMaxPool2d(2, return_indices=True), torch.randn(2, 3, 6, 6))


def zeroed(x):
    x[..., : x.shape[2] - 8] = 0
    return x


FROM_SIZES = {
    "uneven parts": lambda x: torch.cat(x.tensor_split(3, dim=2)[::-1], 2),
    "crops": lambda x: x[..., x.shape[2] - 10 :][:, :, : x.shape[2] - 8],
    "a crop from the end": lambda x: x[..., : 9 - x.shape[2]],
    "a write to a crop": zeroed,
    "a remainder of floats": lambda x: x * (x.shape[2] % 2.5),
    "bits of a size": lambda x: x * (x.shape[2] & 7) + (x.shape[2] | 5),
    "a truth as a number": lambda x: x + x * (x.shape[2] > 12),
    "a pool of fixed windows": lambda x: (
        F.max_pool1d(x, 3, 2, 1, ceil_mode=True)[..., :4] + nn.MaxPool1d(3)(x)[..., :4]
    ),
    "a mean as a pool": lambda x: F.avg_pool1d(x, x.shape[2:]),
    "a maximum as a pool": lambda x: F.max_pool1d(x, x.size(2)),
}


@pytest.mark.parametrize("name", FROM_SIZES)
def test_amounts_that_are_made_of_sizes(name):
    check(Net(lambda net, x: FROM_SIZES[name](x * 2)), (2, 3, 12), (1, 3, 13), (2, 3, 20))


@pytest.mark.parametrize(
    "function", [lambda x: x[..., : x.shape[2] - 8], lambda x: x if x.is_same_size(x.mT) else -x]
)
def test_sizes_that_change_the_meaning_of_a_call_are_refused(function):
    model = check(Net(lambda net, x: function(x)), (2, 3, 12))
    with pytest.raises(upfold.Error, match="another way at a slice or a test of sizes"):
        model(np.ones((2, 5, 5), np.float32))


def test_an_amount_that_is_overwritten_does_not_keep_its_old_value():
    module = Net(lambda net, x: x * (net.n + 0).clamp_(max=1).item(), n=nn.Buffer(torch.tensor(3)))
    check(module, (2, 5))


def test_the_parts_of_a_permuted_tensor_with_many_axes_share_one_copy():
    def attend(net, x):
        q, k, v = net.linear(x).unflatten(3, (3, 2, 5)).permute(3, 0, 1, 4, 2, 5)
        return (q @ k.mT).softmax(-1) @ v

    model = check(Net(attend, linear=nn.Linear(10, 30)), (2, 7, 16, 10))
    steps = model.profile({model.inputs[0].name: np.ones((2, 7, 16, 10), np.float32)}, repeats=1)
    assert sum(step.shape == (3, 14, 2, 16, 5) for step, _ in steps) <= 1


def test_sizes_that_must_agree_or_be_multiples():
    module = Net(lambda net, x, y: (x.view(x.shape[0], -1, 4).sum(2), x + y))
    model, x = upfold.from_torch(module, torch.ones(2, 8), torch.ones(2, 8)), torch.randn(3, 20)
    assert_close(model(x.numpy(), x.numpy()), module(x, x))
    for shapes in ([(3, 18), (3, 18)], [(3, 20), (3, 16)]):
        with pytest.raises(upfold.Error):
            model(*(np.ones(shape, np.float32) for shape in shapes))


def writes(net, x):
    y = net.conv(x)
    first, (second, third) = y[:, :2], y[:, 2:].chunk(2, 1)
    before = first * 1
    y[:, 1, 1:-1] += 3
    third.transpose(1, 2)[:, ::2].mul_(-2)
    y.permute(2, 0, 1)[0].fill_(7)
    y.view(y.shape[0], -1)[:, 5] = 0
    x *= 2
    return y, before, first.relu_(), second + third, x


def test_writes_show_in_every_view():
    check(Net(writes, conv=nn.Conv1d(4, 6, 3)), (2, 4, 12), (3, 4, 17))


def test_weights_that_each_call_merges():
    def merged(net, x):
        net.merged.weight.data = net.first.weight.data + net.second.weight.detach()
        return net.merged(x)

    check(
        Net(merged, **{name: nn.Conv1d(4, 4, 3) for name in ("merged", "first", "second")}),
        (2, 4, 9),
        (1, 4, 30),
    )


def test_amounts_that_are_kept_in_tensors():
    def padded(net, x):
        frames = torch.ceil((x.shape[-1] - net.kernel) / net.stride).to(torch.int64)
        return net.conv(F.pad(x, (0, max(frames * net.stride + net.kernel - x.shape[-1], net.least))))

    amounts = {name: nn.Buffer(torch.tensor(n)) for name, n in (("kernel", 5), ("stride", 3), ("least", 0))}
    check(Net(padded, conv=nn.Conv1d(2, 2, 5, 3), **amounts), (2, 2, 21), (1, 2, 10), (1, 2, 32))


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
