"""Arrays that touch a page which may not be read or written. As a script, runs pickled problems on them."""

import ctypes
import math
import mmap
import pickle
import sys

import numpy as np

PROT_NONE = 0
CANARY = -12345.0


def guarded(shape, side):
    """An array with a guard page at its "start" or "end", and the rest of the memory between two guards."""
    count = math.prod(shape)
    usable = math.ceil(4 * count / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE)
    floats = np.frombuffer(memory, np.float32, usable // 4, mmap.PAGESIZE)
    floats[:] = CANARY
    for page in (floats.ctypes.data - mmap.PAGESIZE, floats.ctypes.data + usable):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
        )
    if side == "start":
        return floats[:count].reshape(shape), floats[count:]
    return floats[-count:].reshape(shape), floats[:-count]


def run_guarded(problem):
    layer = problem.layer()
    for side in ("start", "end"):
        x, beside_x = guarded(problem.x.shape, side)
        out, beside_out = guarded(layer.output_shape(x.shape), side)
        x[...] = problem.x
        problem.check(layer(x, out=out))
        assert np.array_equal(x, problem.x)
        assert (beside_x == CANARY).all() and (beside_out == CANARY).all()


if __name__ == "__main__":
    for problem in pickle.load(sys.stdin.buffer):
        print(problem, flush=True)  # the last line names the problem that crashed
        run_guarded(problem)
