"""A matrix unit in portable loops, which computes what Intel's manual says of AMX."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from bfloat16_emulation import HOST, Emulated

from upfold.backends.cpu import program
from upfold.backends.cpu.llvm.values import Int

ROW, REGISTER = 64, 1024


def flushed(k, x):
    return k.select(x.apply("fabs") < x.like(2.0**-126), x.like(0), x)


@dataclass(frozen=True)
class InLoops(Emulated):
    bfloat16_dots: bool = False

    def dot_quads(self, total, a, b, signed):
        for shift in (0, 8, 16, 24):
            total += (a >> shift & 255) * (b << 24 - shift >> 24)
        return total

    @contextmanager
    def using_matrices(self, k):
        k.matrices = k.local(8 * REGISTER)
        yield
        del k.matrices

    @contextmanager
    def rows(self, k, register):
        with k.repeat(0, 16) as row:
            yield row, k.matrices + (row * ROW + register * REGISTER)

    def clear_matrix(self, k, register):
        with self.rows(k, register) as (_, held):
            k.store(held, k.constant(0))

    def load_matrix(self, k, register, start, pitch, passing):
        with self.rows(k, register) as (row, held):
            k.store(held, k.load(start + row * pitch))

    def store_matrix(self, k, register, start, pitch):
        with self.rows(k, register) as (row, held):
            k.store(start + row * pitch, k.load(held))

    def add_matrix_product(self, k, sums, a, b, integer):
        with self.rows(k, sums) as (_, held):
            totals = [k.load_as(Int, "i32", held)] if integer else [k.constant(0)] * 2
            with k.repeat(0, 16, 1, totals) as word:
                left = k.broadcast(held + (word * 4 + (a - sums) * REGISTER)).bits()
                right = k.load_as(Int, "i32", k.matrices + (word * ROW + b * REGISTER))
                if integer:
                    totals[0] = self.dot_quads(totals[0], left, right, False)
                for half in () if integer else (0, 1):
                    x, y = (flushed(k, (bits >> 16 * half << 16).as_float()) for bits in (left, right))
                    totals[half] = flushed(k, totals[half].plus_product(x, y))
            k.store(held, totals[0] if integer else flushed(k, k.load(held) + (totals[0] + totals[1])))


EMULATED = InLoops(
    "loops", HOST.cpu, (), HOST.extensions, lanes=16, registers=32, quad_inputs=("uint8",), matrix_unit=True
)


def using_a_matrix_unit():
    """The processor's own, if it has one."""
    return mock.patch.object(program, "select_isa", lambda: HOST if HOST.matrix_unit else EMULATED)
