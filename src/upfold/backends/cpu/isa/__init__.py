"""Instruction sets, and the choice among them."""

import os
from functools import cache

import llvmlite.binding as llvm

from upfold.backends.cpu.isa import x86
from upfold.backends.cpu.isa.base import Isa
from upfold.errors import Error


@cache
def available_sets() -> dict[str, Isa]:
    """The sets that this processor and its operating system support, fastest first."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return {"portable": Isa("portable")}
    features = llvm.get_host_cpu_features()
    return {isa.name: isa for isa in x86.SETS if all(features.get(need) for need in isa.needs)}


def select_isa() -> Isa:
    sets = available_sets()
    name = os.environ.get("UPFOLD_ISA") or next(iter(sets))
    if name not in sets:
        raise Error(f"UPFOLD_ISA is {name!r}, but this processor can only run {', '.join(sets)}")
    return sets[name]
