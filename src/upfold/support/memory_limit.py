"""The room under `ulimit -v` and `ulimit -d`.

LLVM, OpenBLAS, and many libraries while they are imported, end the process when an allocation fails. So they
are not started without room.
"""

import sys
from functools import cache
from math import inf

import numpy as np

from upfold.support.errors import OutOfMemory

if sys.platform == "linux":
    import resource

MIB = 1 << 20
_BLAS_BYTES = 48 * MIB  # OpenBLAS's buffer takes 32
_BUFFERED_SIDE = 128  # smaller products do without it


def spare_bytes() -> float:
    """How much more the process may map. Only Linux enforces these limits."""
    if sys.platform != "linux":
        return inf
    # By their columns in `statm`.
    limits = {0: resource.getrlimit(resource.RLIMIT_AS)[0], 5: resource.getrlimit(resource.RLIMIT_DATA)[0]}
    if not (limits := {column: most for column, most in limits.items() if most != resource.RLIM_INFINITY}):
        return inf
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            pages = file.read().split()
    except OSError:
        return inf
    return min(most - int(pages[column]) * resource.getpagesize() for column, most in limits.items())


def require_room(size: int, purpose: str) -> None:
    if (spare := spare_bytes()) < size:
        raise OutOfMemory(
            f"there is not enough memory to {purpose}: that may take {size // MIB} MiB, and the process's "
            f"limit leaves {max(spare, 0) / MIB:.0f}. Raise `ulimit -v` or `ulimit -d`"
        )


def reserve_for_numpy() -> None:
    """Under a limit, makes NumPy's BLAS take the buffer that it keeps, before weights can fill the room."""
    if spare_bytes() < inf:
        _start_blas()


@cache
def _start_blas() -> None:
    require_room(_BLAS_BYTES, "prepare weights")
    square = np.zeros((_BUFFERED_SIDE, _BUFFERED_SIDE))
    np.matmul(square, square)
