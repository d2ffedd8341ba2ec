"""8-bit convolution on AMX, or where the processor lacks that, on a stand-in that does the same in loops."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from forcing import forcing_boxes, forcing_method
from generated import kernels_of
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from instruction_sets import LINUX
from method_sample import with_weights
from object_files import undefined_symbols
from problems import BYTES, Problem, problems

from upfold.backends.cpu import program
from upfold.backends.cpu.codegen.jit import assembly, compile_object
from upfold.backends.cpu.codegen.listing import inner_loops
from upfold.backends.cpu.isa import ALL_SETS, available_sets
from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.llvm.values import Int

AMX = next(isa for isa in ALL_SETS if isa.matrix_unit)


@dataclass(frozen=True)
class InLoops(Isa):
    def dot_quads(self, total, a, b, signed):
        for shift in (0, 8, 16, 24):
            total += (a >> shift & 255) * (b << 24 - shift >> 24)
        return total

    def using_matrices(self, k):
        return nullcontext()

    def multiply_matrices(self, k, sums, rows, panel, vectors):
        (inputs, pitch), step = rows, 64 * vectors
        with k.repeat(0, 32) as row, k.repeat(0, step, 64) as column:
            total = [k.load_as(Int, "i32", panel + column)]
            with k.repeat(0, pitch - 64, 4, total) as offset:
                weights = k.load_as(Int, "i32", panel + (column + step + offset * (step // 4)))
                word = k.broadcast(inputs + (row * pitch + offset)).bits()
                total[0] = self.dot_quads(total[0], word, weights, False)
            k.store(sums + (row * step + column), total[0])


@pytest.mark.parametrize("name", ["matrix unit", "stacked matrix unit"])
@settings(max_examples=60 if AMX.name in available_sets() else 12, suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 1000))
def test_sums_are_exact(name, data, seed):
    operators = ["conv_transpose"] if "stacked" in name else ["conv", "conv_transpose"]
    problem = with_weights(data.draw(problems(operators)), BYTES[seed % 2], byte_weights=True)
    stand_in = InLoops("loops", lanes=16, registers=32, quad_inputs=("uint8",), matrix_unit=True)
    isa = available_sets().get(AMX.name, stand_in)
    with mock.patch.object(program, "select_isa", lambda: isa), forcing_method(name, seed) as used:
        layer, cut_layer = problem.layer(), problem.layer()
        layer.explain(problem.x.shape, problem.dtype)
        assume(used)
        y = layer(problem.x)
        problem.check(y)
        with forcing_boxes(seed):
            np.testing.assert_array_equal(cut_layer(problem.x), y)


def test_a_wide_layer_takes_four_products_for_four_loads():
    problem = Problem("conv", (1, 256, 32, 32), (256, 256, 1, 1), layout="channels_last")
    (kernel,) = kernels_of(with_weights(problem, "uint8", byte_weights=True), AMX)
    (loop,) = (" ".join(it) for it in inner_loops(assembly(AMX, kernel, LINUX)) if "tdpbusd" in " ".join(it))
    assert [len(re.findall(name, loop)) for name in ("tdpbusd", "tileload", "tilestore")] == [4, 4, 0]
    assert not undefined_symbols(compile_object(AMX, kernel, LINUX))
