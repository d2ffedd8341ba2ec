"""The bfloat16 products of x86 and of Arm in portable code, and the sets on which tests run those kernels."""

import random
from dataclasses import dataclass
from functools import partial
from unittest import mock

from upfold.backends.cpu import Program, program
from upfold.backends.cpu.isa import available_sets
from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.lowering.methods import candidates

HOST = next(iter(available_sets().values()))


@dataclass(frozen=True)
class Emulated(Isa):
    """Its conversion to bfloat16 is the portable one."""

    bfloat16_dots: bool = True

    def flush_subnormals(self, k):
        return HOST.flush_subnormals(k)

    def restore_mode(self, k, mode):
        HOST.restore_mode(k, mode)

    def dot_bfloat16(self, total, a, b):
        for shift in (16, 0):
            total = total.plus_product(*((x.bits() >> shift << 16).as_float() for x in (a, b)))
        return total

    def dot_bfloat16_blocks(self, total, a, b):
        for word in (0, 1):
            rows, columns = ([2 * i + word for i in order] for order in ((0, 0, 1, 1), (0, 1, 0, 1)))
            total = self.dot_bfloat16(total, a.shuffle(rows), b.shuffle(columns))
        return total


class EmulatedArm(Emulated):
    vector_constraint = HOST.vector_constraint or "x"


SETS = {
    "as on x86": Emulated("pairs", HOST.cpu, (), HOST.extensions, lanes=16, registers=32),
    "as on Arm": EmulatedArm(
        "blocks", HOST.cpu, (), HOST.extensions, registers=32, by_lane=True, bfloat16_blocks=True
    ),
    **{name: isa for name, isa in available_sets().items() if isa.bfloat16_dots},
}


def using_bfloat16(name):
    """Layers and models that are made inside this block use that one of `SETS`."""
    return mock.patch.object(program, "select_isa", lambda: SETS[name])


def forcing_rounded(name, seed=0):
    """Layers take a method called `name` in bfloat16, where there is one."""

    def choose(geometry, size, target, exact):
        methods = candidates(geometry, size, target)
        tiles = [getattr(getattr(method, "inner", method), "tile", None) for method in methods]
        named = [
            method
            for method, tile in zip(methods, tiles, strict=True)
            if method.name == name and getattr(tile, "arithmetic", None) is Arithmetic.BFLOAT16
        ]
        return random.Random(seed).choice(named) if named else methods[0]

    return mock.patch("upfold.backends.cpu.Program", partial(Program, choose=choose))
