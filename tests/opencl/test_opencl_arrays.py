"""Arrays that live on a device, and what happens when there is no device or no room on it."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from opencl_samples import SWAP, X, Y, closed_gate, new_queue, swapping_layer
from pyopencl import array as device_array
from small_models import sum_and_difference

import upfold


@pytest.fixture(scope="module")
def queue():
    return new_queue()


@pytest.fixture(scope="module")
def layer():
    return swapping_layer()


def test_a_device_array_stays_on_its_queue(layer, queue):
    x = device_array.to_device(queue, X)
    with mock.patch.object(cl, "enqueue_copy", wraps=cl.enqueue_copy) as copied:
        first = layer(x)
        copied.reset_mock()
        second = layer(first)
    assert not copied.called and first.queue == second.queue == queue
    np.testing.assert_array_equal(first.get(), Y)
    np.testing.assert_array_equal(second.get(), X)
    np.testing.assert_array_equal(upfold.conv(x, SWAP, device="opencl").get(), Y)


@pytest.mark.parametrize("out_on_device", [False, True])
@pytest.mark.parametrize("x_on_device", [False, True])
def test_out_may_be_on_either_side(layer, queue, x_on_device, out_on_device):
    x = device_array.to_device(queue, X) if x_on_device else X
    out = device_array.zeros(queue, Y.shape, np.float32) if out_on_device else np.zeros_like(Y)
    assert layer(x, out=out) is out
    np.testing.assert_array_equal(out.get() if out_on_device else out, Y)


@pytest.mark.parametrize("index", [np.s_[1:], np.s_[:, :, 1::2], np.s_[::-1, :, :5], np.s_[:0]], ids=str)
def test_views_as_input_and_as_out(layer, queue, index):
    whole, expected = device_array.zeros(queue, Y.shape, np.float32), np.zeros_like(Y)
    view = whole[index]
    layer(device_array.to_device(queue, X)[index], out=view)
    expected[index] = Y[index]
    np.testing.assert_array_equal(whole.get(), expected)


def test_out_may_be_the_input(layer, queue):
    x, on_host = device_array.to_device(queue, X), X.copy()
    np.testing.assert_array_equal(layer(x, out=x).get(), Y)
    np.testing.assert_array_equal(layer(on_host, out=on_host), Y)


def test_it_waits_for_its_input_s_events_on_a_queue_without_order(queue):
    unordered = cl.CommandQueue(
        queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    two_steps = upfold.Conv(
        SWAP.astype(np.int8),
        activation="sigmoid",
        **dict.fromkeys(("input_quant", "weight_quant"), upfold.Quantization(1.0)),
        output_quant=upfold.Quantization(1 / 8),
        device="opencl",
    )
    values = X.astype(np.uint8) % 3
    expected, x = two_steps(values), device_array.zeros(unordered, X.shape, np.uint8)
    two_steps(x).finish()
    gate = cl.UserEvent(queue.context)
    x.add_event(
        cl.enqueue_copy(unordered, x.data, device_array.to_device(queue, values).data, wait_for=[gate])
    )
    y = two_steps(x)
    gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(y.get(), expected)
    assert len(np.unique(expected)) == 3


def test_a_later_call_does_not_overtake_a_read_on_a_queue_without_order(layer, queue):
    unordered = new_queue(queue.context, ordered=False)
    x, ones, y = (device_array.to_device(unordered, values) for values in (X, np.ones_like(X), 0 * X))
    gate = cl.UserEvent(queue.context)
    y.add_event(gate)
    layer(x, out=y)
    try:
        # Some drivers order the uses of a buffer by themselves, so the values alone prove little.
        assert x.events == y.events
        layer(ones, out=x)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(y.get(), Y)
    np.testing.assert_array_equal(x.get(), 1)


def test_a_dropped_result_is_not_reused_while_another_queue_reads_it(layer, queue):
    other, x, ones = (
        new_queue(queue.context),
        *(device_array.to_device(queue, v) for v in (X, np.ones_like(X))),
    )
    with closed_gate(other):
        back = layer(layer(x).with_queue(other))
        later = layer(ones)
        layer(device_array.to_device(new_queue(queue.context), X)).finish()
    np.testing.assert_array_equal(back.get(), X)
    np.testing.assert_array_equal(later.get(), 1)
    assert back.allocator is not later.allocator


def test_out_waits_for_its_own_queue(layer, queue):
    other = new_queue(queue.context)
    x, out = device_array.to_device(queue, X), device_array.zeros(other, X.shape, np.float32)
    with closed_gate(other):
        cl.enqueue_fill_buffer(other, out.data, np.float32(7), 0, out.nbytes)
        layer(x, out=out)
        layer(device_array.to_device(new_queue(queue.context), X)).finish()
    np.testing.assert_array_equal(out.get(), Y)


@pytest.mark.parametrize("shift", [0, 1, 4])
def test_memory_of_the_host_s_at_any_address(queue, shift):
    def wrapped(values):
        buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=values)
        return device_array.Array(queue, (1, 8, 4), np.float32, data=buffer)

    layer, values = (
        upfold.Upsample(1, layout="channels_last", device="opencl"),
        np.arange(99, dtype=np.float32),
    )
    y = layer(wrapped(values[shift : shift + 32]), out=wrapped(np.zeros(99, np.float32)[shift : shift + 32]))
    assert all(event.command_execution_status == cl.command_execution_status.COMPLETE for event in y.events)
    np.testing.assert_array_equal(y.get().ravel(), values[shift : shift + 32])


def test_a_model_takes_arrays_from_both_sides(queue):
    model = upfold.load(sum_and_difference().SerializeToString(), device="opencl")
    a, b = X[:1, :2, :3].copy(), X[1:, :2, :3].copy()
    total, difference = model(device_array.to_device(queue, a), b)
    np.testing.assert_array_equal(total.get(), a + b)
    np.testing.assert_array_equal(difference.get(), a - b)


def test_threads_and_copies_share_a_layer(layer):
    inputs = [np.tile(X + i, (1, 1, i)) for i in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            np.testing.assert_array_equal(y, x[:, [1, 0, 3, 2]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(X), Y)


def test_refusals(layer, queue):
    x = device_array.to_device(queue, X)
    elsewhere = device_array.to_device(new_queue(), X)

    def over(flags, size, **view):
        return device_array.Array(queue, X.shape, X.dtype, data=cl.Buffer(queue.context, flags, size), **view)

    flags, size = cl.mem_flags, X.nbytes
    for call, message in [
        (lambda: layer(over(flags.READ_WRITE, size - 4)), "an input must lie within its buffer of 188 bytes"),
        (lambda: layer(x, out=over(flags.READ_WRITE, size, offset=4)), "out must lie .* bytes 4 to 196"),
        (lambda: layer(over(flags.READ_WRITE, size, strides=(-96, 24, 4))), "bytes -96 to 96"),
        (lambda: layer(x, out=over(flags.READ_ONLY, size)), "out must be writeable"),
        (lambda: layer(over(flags.WRITE_ONLY, size)), "must be readable"),
        (lambda: upfold.Conv(SWAP)(x), "pass device='opencl'"),
        (lambda: upfold.Conv(SWAP)(X, out=x), "out is on an OpenCL device"),
        (lambda: upfold.Conv(x, device="opencl"), "weight must be in the host's memory"),
        (lambda: layer(device_array.zeros(queue, X.shape, np.float64)), "got float64"),
        (lambda: layer(x, out=x[:1]), r"out must have shape \(2, 4, 6\)"),
        (lambda: layer(x, out=device_array.zeros(queue, X.shape, np.float16)), "out must be a float32"),
        (lambda: layer(x, out=elsewhere), "same OpenCL context"),
        (lambda: layer(x.with_queue(None)), "must have a queue"),
        (lambda: upfold.Conv(SWAP, device="opencl:99"), "no device 'opencl:99': choose 'opencl:0'"),
        (lambda: upfold.upsample(X[..., None], (2**20, 2**20), device="opencl"), "memory.*smaller batch"),
    ]:
        with pytest.raises(upfold.Error, match=message):
            call()
    np.testing.assert_array_equal(layer(x).get(), Y)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("", "no OpenCL driver with a device was found: install"),
        ("import sys; sys.modules['pyopencl'] = None", "needs PyOpenCL: install"),
    ],
)
def test_without_a_driver_or_the_package_nothing_falls_back(before, message, tmp_path):
    script = f"{before}\nimport upfold\nprint(len(upfold.devices()))\nupfold.Upsample(2, device='opencl')"
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path)}
    environment.pop("OCL_ICD_FILENAMES", None)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (
        result.stdout == "1\n" and "upfold.support.errors.Error" in result.stderr and message in result.stderr
    )
