"""A small layer and queues for tests of the OpenCL host code. Sharing one kernel keeps them quick."""

from collections import deque
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

import upfold
from upfold.backends.gpu.drivers.opencl.devices import find_device

X = np.arange(2 * 4 * 6, dtype=np.float32).reshape(2, 4, 6)
# Swaps neighbouring channels, so that writing over the input would show.
SWAP = np.eye(4, dtype=np.float32)[[1, 0, 3, 2], :, None]
Y = X[:, [1, 0, 3, 2]]

# On Intel's runtime a queue does not keep its context alive.
_contexts = deque(maxlen=4)


def swapping_layer(device="opencl"):
    return upfold.Conv(SWAP, device=device)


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
