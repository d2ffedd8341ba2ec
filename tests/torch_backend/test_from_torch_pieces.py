"""Tiles and streams of a module that looks at its input's size."""

import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from unittest import mock

import dask.array
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import Net, fresh_inference  # noqa: F401
from torch_exported import assert_close

import upfold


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
