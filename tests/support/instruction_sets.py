"""The instruction sets that this processor can run, and the systems that code is made for."""

import os
from unittest import mock

from upfold.backends.cpu.isa import available_sets

INSTRUCTION_SETS = list(available_sets())
# The set decides the architecture.
SYSTEMS = LINUX, MACOS, WINDOWS = "x86_64-unknown-linux-gnu", "arm64-apple-darwin23", "x86_64-pc-windows-msvc"


def using(instruction_set):
    """Layers and models that are made and first run inside this block use `instruction_set`."""
    return mock.patch.dict(os.environ, UPFOLD_ISA=instruction_set)
