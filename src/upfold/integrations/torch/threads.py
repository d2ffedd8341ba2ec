"""The threads on which a compiled model runs."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch

from upfold.backends.cpu.execution.openmp import OpenMpPool
from upfold.backends.cpu.execution.threads import Pool, get_num_threads, get_pool


class Team(NamedTuple):
    """So many threads of a pool, the caller included."""

    pool: Pool
    threads: int


def current_team() -> Team:
    """PyTorch's own threads where they can be borrowed, and no more than either library is allowed."""
    return Team(_pool(), min(torch.get_num_threads(), get_num_threads()))


@cache
def _pool() -> Pool:
    # Looking symbols up through PyTorch's extension finds the very OpenMP library that it uses.
    library = ctypes.CDLL(torch._C.__file__)
    return OpenMpPool(library) if OpenMpPool.can_use(library) else get_pool()
