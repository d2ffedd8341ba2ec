"""A small layer and queues for tests of the OpenCL host code. Sharing one kernel keeps them quick."""

from collections import deque
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
from graphs import conv, normal

import upfold
from upfold.backends.gpu.drivers.opencl.devices import find_device
from upfold.ir.composites import norms, products
from upfold.ir.values import constant

X = np.arange(2 * 4 * 6, dtype=np.float32).reshape(2, 4, 6)
# Swaps neighbouring channels, so that writing over the input would show.
SWAP = np.eye(4, dtype=np.float32)[[1, 0, 3, 2], :, None]
Y = X[:, [1, 0, 3, 2]]

# On Intel's runtime a queue does not keep its context alive.
_contexts = deque(maxlen=4)


def swapping_layer(device="opencl"):
    return upfold.Conv(SWAP, device=device)


def attention(b, x):
    """Of (batch, length, 8), with two heads."""
    normed = norms.layer_norm(b, x, [2], 1.0, 0.0, 1e-5)
    all_three = b.reshape(products.matmul(b, normed, constant(normal(8, 24) / 4)), (*x.shape[:2], 6, 4))
    queries, keys, values = (b.transpose(b.slice(all_three, 2, i, 2), (0, 2, 1, 3)) for i in (0, 2, 4))
    shares = norms.softmax(b, products.matmul(b, queries, b.transpose(keys, (0, 1, 3, 2))), [3])
    mixed = b.reshape(b.transpose(products.matmul(b, shares, values), (0, 2, 1, 3)), x.shape)
    return b.map(lambda x, y: x + y, x, mixed)


def channel_slices(b, x):
    """Views of four channels, whose offset or stride is a multiple of four only at some sizes."""
    wide = conv(b, x, 16)
    rows = b.to_channels_first(b.slice(b.map(lambda x: x + 1, x), 2, 0, 4))
    return [conv(b, b.slice(wide, 1, x.shape[2], 4), 4), conv(b, rows, 4)]


def new_queue(context=None, ordered=True):
    properties = 0 if ordered else cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    _contexts.append(context or cl.Context([find_device(0)]))
    return cl.CommandQueue(_contexts[-1], properties=properties)


@contextmanager
def closed_gate(queue):
    """Stands in for long work: nothing on `queue` starts before the block's end."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
