"""Arrays that touch a page which may not be read or written. As a script, runs pickled problems on them."""

import ctypes
import math
import mmap
import pickle
import sys

import numpy as np

PROT_NONE = 0
CANARY = 0xC7  # in every byte


def guarded(shape, side, dtype=np.float32):
    """An array with a guard page at its "start" or "end", and the other bytes between two guards."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    usable = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE)
    inside = np.frombuffer(memory, np.uint8, usable, mmap.PAGESIZE)
    inside[:] = CANARY
    for page in (inside.ctypes.data - mmap.PAGESIZE, inside.ctypes.data + usable):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
        )
    if side == "start":
        return inside[:size].view(dtype).reshape(shape), inside[size:]
    return inside[-size:].view(dtype).reshape(shape), inside[:-size]


def run_guarded(problem):
    layer = problem.layer()
    for side in ("start", "end"):
        x, beside_x = guarded(problem.x.shape, side, problem.dtype)
        out, beside_out = guarded(layer.output_shape(x.shape), side, problem.dtype)
        x[...] = problem.x
        problem.check(layer(x, out=out))
        assert np.array_equal(x, problem.x)
        assert (beside_x == CANARY).all() and (beside_out == CANARY).all()


if __name__ == "__main__":
    for problem in pickle.load(sys.stdin.buffer):
        print(problem, flush=True)  # the last line names the problem that crashed
        run_guarded(problem)
