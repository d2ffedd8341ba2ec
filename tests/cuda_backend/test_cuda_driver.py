"""The CUDA driver's own logic, on a stand-in that needs no GPU."""

import gc
import os
import pickle
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from cuda_stand_in import RESULT, Refusal, bytes_at, standing_in
from graphs import built, conv, normal
from onnx import parser
from opencl_samples import SWAP, X, Y
from problems import Problem

import upfold
from upfold.backends.gpu.drivers.cuda import dlpack, graphs
from upfold.backends.gpu.drivers.cuda.program import Program
from upfold.ir.interpreter import interpret

GATHER = """<ir_version: 8, opset_import: ["" : 17]>
g (float[5] x, int64[N] at) => (float[N] y) { y = Gather(x, at) }"""
NON_ZERO = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }"""


class Foreign:
    """An array that only DLPack reaches. The stand-in's memory is the host's, so it wraps NumPy's."""

    def __init__(self, array, index=0):
        self.array, self.index = array, index

    def __dlpack_device__(self):
        return dlpack.CUDA, self.index

    def __dlpack__(self, stream, **keywords):
        return self.array.__dlpack__(**keywords)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=self.from_dlpack)

    @staticmethod
    def from_dlpack(exported):
        tensor = dlpack.Tensor.inside(capsule := exported.__dlpack__(stream=1))
        assert (tensor.device_type, tensor.device_id) == exported.__dlpack_device__()
        index, tensor.device_type, tensor.device_id = tensor.device_id, 1, 0
        return Foreign(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **keywords: capsule)), index)


class Streamed:
    """As much of CuPy's array as upfold uses."""

    def __init__(self, array):
        self.array, self.shape, self.strides, self.dtype = array, array.shape, array.strides, array.dtype
        self.data = SimpleNamespace(ptr=array.ctypes.data)

    def __dlpack_device__(self):
        return dlpack.CUDA, 0


@pytest.fixture
def cuda():
    with standing_in() as stand_in:
        yield stand_in


@pytest.fixture
def stream(cuda):
    """That of `Streamed` arrays. Their allocator hands out one block for each size, or else a new one."""
    handle, blocks = cuda.cuStreamCreate(), {}

    def empty(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = cuda.cuMemAlloc(size)
        address = blocks.setdefault(size, address) if dtype == "uint8" else address
        return Streamed(bytes_at(address, size).view(dtype).reshape(shape))

    streams = SimpleNamespace(
        get_current_stream=lambda index: SimpleNamespace(ptr=handle),
        Device=mock.MagicMock(),
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    # `patch.dict` would also forget the modules that are imported meanwhile.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Streamed, empty=empty, cuda=streams))
        yield handle


def three_layers():
    return built(lambda b, x: conv(b, conv(b, conv(b, x, 8, 3), 8, 3), 4, 3), [None, 4, None])


def model_of(text):
    return upfold.load(parser.parse_model(text).SerializeToString(), device="cuda")


def test_numpy_arrays_come_and_go(cuda):
    layer = upfold.Conv(SWAP, device="cuda:1")
    np.testing.assert_array_equal(layer(X), Y, strict=True)
    assert layer(X, out := np.empty_like(Y)) is out and np.array_equal(out, Y)
    assert layer(X[:0]).shape == (0, 4, 6) and "cuda:1" in layer.explain(X.shape)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(X), Y)
    assert [device.name for device in upfold.devices()][-2:] == ["cuda:0", "cuda:1"]


def test_dlpack_arrays_are_read_where_they_lie_and_give_their_own_kind(cuda):
    layer = upfold.Conv(Foreign(SWAP.copy()), device="cuda")
    layer(X)
    cuda.calls.clear()
    np.testing.assert_array_equal(layer(Foreign(X)).array, Y, strict=True)
    assert (cuda.calls["cuLaunchKernelEx"], cuda.calls["cuMemcpyHtoDAsync"]) == (1, 0)
    np.testing.assert_array_equal(layer(Foreign(X[::-1, :, 1::2])).array, Y[::-1, :, 1::2])
    misaligned = np.append(np.float32(0), X)[1:].reshape(X.shape)
    np.testing.assert_array_equal(layer(Foreign(misaligned)).array, Y)


def test_a_call_goes_to_the_callers_stream_and_does_not_wait(cuda, stream):
    layer, x = upfold.Conv(SWAP, device="cuda"), np.zeros_like(X)
    cuda.enqueue(stream, lambda: np.copyto(x, X))
    y = layer(Streamed(x))
    assert len(cuda.streams[stream]) == 2
    cuda.drain(stream)
    np.testing.assert_array_equal(y.array, Y)


def test_arrays_of_two_libraries_are_ordered_on_both_streams(cuda, stream):
    layer, out = upfold.Conv(SWAP, device="cuda"), np.zeros_like(X)
    cuda.enqueue(stream, lambda: out.fill(7))
    layer(Foreign(X), Streamed(out))
    cuda.drain(stream)
    np.testing.assert_array_equal(out, Y)


def test_a_model_replays_as_one_graph_on_new_arrays(cuda, stream):
    program = Program(graph := three_layers())
    inputs = [np.float32(normal(2, 4, 9) + turn) for turn in range(5)]
    results = [program.run((Streamed(x),))[0] for x in inputs[:2]]
    cuda.calls.clear()
    results += [program.run((Streamed(x),))[0] for x in inputs[2:]]
    assert (cuda.calls["cuGraphLaunch"], cuda.calls["cuLaunchKernelEx"]) == (3, 0)
    assert cuda.calls["cuGraphExecKernelNodeSetParams"] == 2 * 3
    cuda.drain(stream)
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_allclose(y.array, *interpret(graph, [x]), rtol=1e-4, atol=1e-4)


def test_a_callers_graph_keeps_the_weights_until_it_is_gone(cuda, stream):
    x = np.zeros_like(X)
    cuda.cuStreamBeginCapture(stream)
    y = upfold.Conv(SWAP, device="cuda")(Streamed(x))
    with pytest.raises(upfold.Error, match="captured"):
        upfold.Conv(SWAP, device="cuda")(Streamed(x), np.empty_like(Y))
    graph = cuda.cuStreamEndCapture(stream)
    gc.collect()
    graphs.release_unused()
    x[...] = X
    cuda.cuGraphLaunch(cuda.cuGraphInstantiate(graph, 0), stream)
    cuda.drain(stream)
    np.testing.assert_array_equal(y.array, Y)
    cuda.cuGraphDestroy(graph)
    graphs.release_unused()
    assert list(cuda.allocations) == [y.data.ptr]


def test_a_callers_graph_keeps_what_cupy_would_hand_out_again(cuda, stream):
    program, cupy, made = Program(three_layers()), sys.modules["cupy"], weakref.WeakSet()

    def empty(*arguments, plain=cupy.empty):
        made.add(array := plain(*arguments))
        return array

    cupy.empty = empty
    cuda.cuStreamBeginCapture(stream)
    program.run((Streamed(normal(2, 4, 9)),))
    graph = cuda.cuStreamEndCapture(stream)
    graphs.release_unused()
    assert sorted(array.dtype.name for array in made) == ["float32", "uint8"]
    cuda.cuGraphDestroy(graph)
    graphs.release_unused()
    assert not made


def test_reading_sizes_from_the_gpu_is_refused_in_a_capture(cuda, stream):
    cuda.cuStreamBeginCapture(stream)
    with pytest.raises(upfold.Error, match="cannot be captured"):
        model_of(NON_ZERO)(Streamed(np.float32([0, 2, 0, 3])))


def test_a_result_outlasts_the_work_that_its_consumer_has_enqueued(cuda):
    layer, consumer, seen = upfold.Conv(SWAP, device="cuda"), cuda.cuStreamCreate(), Y.copy() * 0
    y = layer(Foreign(X))
    cuda.cuMemcpyDtoHAsync(seen.ctypes.data, y.array.ctypes.data, seen.nbytes, consumer)
    del y
    layer(Foreign(X + 1))
    cuda.drain(consumer)
    np.testing.assert_array_equal(seen, Y)


def test_new_sizes_share_the_weights_and_a_dropped_program_frees_all(cuda):
    program = Program(three_layers())
    program.run((normal(1, 4, 9),))
    cuda.calls.clear()
    program.run((normal(1, 4, 10),))
    assert cuda.calls["cuMemAlloc"] == cuda.calls["cuModuleLoadData"] == 0
    del program
    assert not cuda.allocations


def test_a_profile_times_each_step(cuda):
    timed = Program(three_layers()).profile((normal(1, 4, 9),), 2)
    assert len(timed) >= 3 and all(seconds > 0 for _, seconds in timed)


def test_an_index_out_of_range_is_an_error_once(cuda):
    model, x = model_of(GATHER), np.arange(5, dtype=np.float32)
    with pytest.raises(IndexError, match="7"):
        model(Foreign(x), np.array([1, 7]))
    assert model(Foreign(x), np.array([1, -1])).array.tolist() == [1, 4]


def test_sizes_may_depend_on_data(cuda):
    assert model_of(NON_ZERO)(Foreign(np.float32([0, 2, 0, 3]))).array.tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Foreign(X, 1),), "the input is on cuda:1, but this runs on cuda:0"),
        ((Foreign(X.astype(np.float64)),), "float32 or float16 array, got float64 on a CUDA device"),
        ((X, Foreign(Y.copy())), "out on a CUDA device must be PyTorch's tensor or CuPy's array"),
        ((X, np.empty((2, 4, 5), np.float32)), r"out must have shape \(2, 4, 6\)"),
    ],
)
def test_unfit_arrays_are_refused(cuda, arguments, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.Conv(SWAP, device="cuda")(*arguments)


def test_a_lack_of_memory_is_an_error_that_the_layer_survives():
    problem = Problem("upsample", (1, 1, 4000), geometry={"scale": 8})
    with standing_in(memory=1 << 20) as cuda:
        layer = problem.layer(device="cuda")
        with pytest.raises(MemoryError, match="this run needs"):
            layer(replace(problem, shape=(16, 1, 4000)).x)
        problem.check(layer(problem.x))
        taken = cuda.cuMemAlloc(1 << 19)
        with pytest.raises(upfold.Error, match="out of memory"):
            layer(replace(problem, shape=(6, 1, 4000)).x)
        cuda.cuMemFree(taken)
        problem.check(layer(problem.x))


def test_weights_get_the_memory_that_the_callers_allocator_holds_idle(cuda, stream):
    cupy, layer = sys.modules["cupy"], upfold.Conv(SWAP, device="cuda")
    x = cupy.empty(X.shape, "float32")
    cuda.memory = 1 << 20
    idle = cuda.cuMemAlloc(cuda.memory - X.nbytes)
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=lambda: cuda.cuMemFree(idle))
    assert layer(x).shape == X.shape and idle not in cuda.allocations


@pytest.mark.parametrize(
    ("function", "outcome", "message"),
    [
        ("cuDriverGetVersion", RuntimeError("no library"), "no CUDA driver was found"),
        ("cuDriverGetVersion", [12040], "too old: it supports CUDA 12.4, and upfold's kernels need 13.0"),
        ("cuInit", Refusal(RESULT.CUDA_ERROR_NO_DEVICE), "finds no device"),
        ("cuInit", Refusal(RESULT.CUDA_ERROR_NOT_INITIALIZED), "cannot be used after a fork"),
        ("cuInit", Refusal(RESULT.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH), "SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_a_driver_that_cannot_start_says_why(cuda, function, outcome, message):
    with mock.patch.object(cuda, function, side_effect=outcome), pytest.raises(upfold.Error, match=message):
        upfold.Upsample(2, device="cuda")


def test_a_device_that_is_missing_or_too_old_is_refused(cuda):
    with pytest.raises(upfold.Error, match=r"no device 'cuda:2': choose 'cuda:0' \(Stand-in\), 'cuda:1'"):
        upfold.Upsample(2, device="cuda:2")
    with (
        mock.patch("upfold.backends.gpu.drivers.cuda.nvrtc.capabilities", lambda: [90, 120]),
        pytest.raises(upfold.Error, match=r"but this NVRTC compiles for 9\.0 to 12"),
    ):
        upfold.Upsample(2, device="cuda")


def test_a_child_is_refused_and_leaves_the_driver_alone(cuda):
    layer = upfold.Conv(SWAP, device="cuda")
    layer(X)
    if not (child := os.fork()):
        cuda.calls.clear()
        try:
            layer(X)
        except upfold.Error as error:
            message = str(error)
            del layer, error
            gc.collect()
            os._exit(int("after a fork" not in message or bool(cuda.calls)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(layer(X), Y)
