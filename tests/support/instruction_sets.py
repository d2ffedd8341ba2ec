"""The instruction sets that this processor can run."""

import os
from unittest import mock

from llvmlite.binding import get_host_cpu_features

_NEEDS = {"portable": [], "avx2": ["avx2", "fma"], "avx512": ["avx512f", "avx512vl", "avx512bw", "avx512dq"]}
_FEATURES = get_host_cpu_features()

INSTRUCTION_SETS = [name for name, needs in _NEEDS.items() if all(map(_FEATURES.get, needs))]


def using(instruction_set):
    """Layers and models that are made and first run inside this block use `instruction_set`."""
    return mock.patch.dict(os.environ, UPFOLD_ISA=instruction_set)
