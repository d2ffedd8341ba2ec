"""Large weights are not read at each call where the system reports writes, and every change is still seen."""

import ctypes
import mmap
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch_compiled import assert_same, check, compile_with_upfold, fresh_inference  # noqa: F401

from upfold.backends.cpu.execution.fingerprint import Fingerprint
from upfold.support import write_watch

needs_watch = pytest.mark.skipif(not write_watch.can_watch(), reason="the system does not report writes")


def rested(model):
    compiled, x = compile_with_upfold(model), torch.randn(1, 64, 3, 3)
    for _ in range(20):
        compiled(x)
    return compiled, x


def convolution():
    return nn.Conv2d(64, 64, 3, padding=1)


def read_from_a_pipe(array):
    source, sink = os.pipe()
    os.write(sink, np.ones(100, np.float32).tobytes())
    os.readv(source, [array])
    os.close(source), os.close(sink)


@needs_watch
def test_resting_weights_are_not_read():
    model = convolution()
    compiled, x = rested(model)
    with mock.patch.object(
        Fingerprint, "__call__", autospec=True, side_effect=Fingerprint.__call__
    ) as hashed:
        check(model, x, compiled=compiled)
    pieces = sum(len(call.args[0](*call.args[1:])) // 16 for call in hashed.call_args_list)
    assert pieces <= 3  # the bias, and each end of the weight


@pytest.mark.parametrize("watches", [True, False])
def test_every_kind_of_write_is_seen(watches):
    model = convolution()
    flat = model.weight.detach().numpy().reshape(-1)
    writes = [
        lambda: flat.__setitem__(0, 5),
        lambda: flat.__setitem__(-1, 5),
        lambda: model.weight.data[30].add_(1),
        lambda: ctypes.memset(flat.ctypes.data + 40_000, 0, 400),
        lambda: read_from_a_pipe(flat[20_000:20_100]),
        lambda: setattr(model.weight, "data", torch.randn_like(model.weight)),
    ]
    with mock.patch.object(write_watch, "can_watch", lambda: watches):
        for write in writes:
            compiled, x = rested(model)
            before = compiled(x)
            write()
            assert not torch.allclose(check(model, x, compiled=compiled), before)


def test_one_region_does_not_hide_a_write_from_another():
    model = convolution()
    (first, x), (second, _) = rested(model), rested(longer := nn.Sequential(model, nn.ReLU()))
    model.weight[30] += 1
    for _ in range(20):
        first(x)
    assert_same(second(x), longer(x))


@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_a_change_to_a_mapped_file_is_seen(access, tmp_path):
    model = convolution()
    with open(tmp_path / "weight", "w+b", buffering=0) as file:
        file.write(model.weight.detach().numpy().tobytes())
        mapped = mmap.mmap(file.fileno(), 0, access=access)
        model.weight.data = torch.frombuffer(mapped, dtype=torch.float32).view_as(model.weight)
        compiled, x = rested(model)
        file.seek(40_000)
        file.write(bytes(4000))
    check(model, x, compiled=compiled)


@needs_watch
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_watches_its_own_memory():
    array = np.ones(1 << 16, np.float32)
    span = write_watch.whole_pages(array.ctypes.data, array.nbytes)
    watched = write_watch.watch([span])
    if not (child := os.fork()):
        inherited, own = write_watch.are_unwritten(watched), write_watch.watch([span])
        before = write_watch.are_unwritten(own)
        array[30_000] = 2
        os._exit(int((inherited, before, write_watch.are_unwritten(own)) != (False, True, False)))
    assert os.waitpid(child, 0)[1] == 0
    assert write_watch.are_unwritten(watched)


@needs_watch
def test_pages_that_were_given_back_count_as_written():
    memory = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8)
    array[:] = 1
    watched = write_watch.watch([write_watch.whole_pages(array.ctypes.data, array.nbytes)])
    assert write_watch.are_unwritten(watched)
    memory.madvise(mmap.MADV_DONTNEED, 2 << 20, 4 << 20)
    assert not write_watch.are_unwritten(watched)
