"""The instruction sets that this processor can run."""

import os
from unittest import mock

from upfold.backends.cpu.isa import available_sets

INSTRUCTION_SETS = list(available_sets())


def using(instruction_set):
    """Layers and models that are made and first run inside this block use `instruction_set`."""
    return mock.patch.dict(os.environ, UPFOLD_ISA=instruction_set)
