"""8-bit kernels at the limits of their types, and their code for each instruction set."""

from functools import partial

import numpy as np
import pytest
from instruction_sets import INSTRUCTION_SETS, LINUX, using
from object_files import undefined_symbols

from upfold.backends.axes import NHWC, Y
from upfold.backends.cpu import Program
from upfold.backends.cpu.codegen.jit import compile_object
from upfold.backends.cpu.isa import ALL_SETS
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.indirection import TileShape
from upfold.backends.cpu.kernels.integer_dot import IntegerProduct
from upfold.backends.cpu.kernels.kernel import TypedKernel
from upfold.backends.cpu.kernels.look_up import LookUpBytes
from upfold.backends.cpu.kernels.winograd import Spread
from upfold.backends.cpu.lowering.methods import candidates
from upfold.backends.cpu.lowering.tiles import best_tile
from upfold.backends.cpu.target import host_target
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites.products import transpose_matrices
from upfold.ir.encoding import Encoding, Quantized
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.window import Window


def largest_tile(used, geometry, size, target, exact):
    tiled = [method for method in candidates(geometry, size, target) if method.name == "winograd"]
    used.append(tiled[-1].outputs)
    return tiled[-1]


def summed(x, zero, weight, weight_zero=0):
    """By Winograd's largest tile, which it also returns, and by NumPy."""
    b, used = Builder(), []
    conv = quantized.integer_convolution(weight, weight_zero, None, (Window(3, padding=(1, 1)),) * 2)
    source = Quantized(b.input("x", x.dtype.name, x.shape), Encoding(x.dtype.name, 1.0, zero))
    graph = b.graph([quantized.sum_products(b, source, conv)])
    (got,) = Program(graph, choose=partial(largest_tile, used)).run((x,))
    np.testing.assert_array_equal(got, graph.nodes[0].op.evaluate(x, conv.weight)[0])
    return used[-1]


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 255), ("int8", 127)])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_large_winograd_tiles_are_exact_on_extreme_values(isa, dtype, zero):
    """114 channels of -128 bring the sums just below the 2^25 that such a tile leaves them."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = random.choice(np.array([limits.min, limits.max], dtype), (2, 114, 16, 15))
    # Whole planes of either end, and the signs that the input transform magnifies most.
    signs = np.resize([1, 0, -1, 0], 16)
    x[0] = np.where(np.outer(signs, signs[:15]) < 0, limits.max, limits.min)
    x[0, :, 8:, 8:], x[0, :, :4, 8:] = limits.max, limits.min
    weight = random.choice(np.int8([-128, 127]), (19, 114, 3, 3))
    weight[0], weight[1], weight[2] = (
        -128,
        127,
        np.int8([[127, -128, 127], [-128, 127, -128], [127, -128, 127]]),
    )
    with using(isa):
        assert summed(x, zero, weight) == (4, 4)


@pytest.mark.parametrize(("channels", "weight_zero"), [(115, 0), (8, 127)], ids=["sums", "weights"])
def test_large_winograd_tiles_are_left_out_where_they_would_overflow(channels, weight_zero):
    x, weight = np.full((1, channels, 16, 16), 255, "uint8"), np.full((16, channels, 3, 3), -128, "int8")
    assert summed(x, 0, weight, weight_zero) != (4, 4)


@pytest.mark.parametrize("flipped", [(False, False), (False, True), (True, False)], ids=str)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_computed_factors_with_any_strides_and_free_sizes(isa, flipped):
    b, random = Builder(), np.random.default_rng(0)
    given = [b.input(name, "uint8", (2, None, None)) for name in "xy"]
    centred = [b.map(lambda x: x - 200, x, dtype="int16") for x in given]
    factors = [transpose_matrices(b, x) if f else x for x, f in zip(centred, flipped, strict=True)]
    with using(isa):
        program = Program(b.graph([b.add(Dot(), *factors)]))
    for rows, depth, columns in [(13, 327, 70), (1, 1, 1), (7, 64, 17)]:
        x, y = (random.integers(0, 256, (2, *shape), "uint8") for shape in ((rows, depth), (depth, columns)))
        arrays = [a.swapaxes(1, 2).copy() if f else a for a, f in zip((x, y), flipped, strict=True)]
        expected = (x.astype(np.int32) - 200) @ (y.astype(np.int32) - 200)
        np.testing.assert_array_equal(program.run(tuple(arrays))[0], expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_tables_on_runs_of_every_length(isa, dtype):
    """Each table writes some columns of a concatenation."""
    b, random, encoding = Builder(), np.random.default_rng(0), Encoding(dtype, 1.0, 0)
    table = random.permutation(256).astype(dtype)
    arrays = [random.integers(0, 256, (9, n)).astype(dtype) for n in (1, 3, 4, 7, 8, 16, 31, 40, 64, 100)]
    sources = [Quantized(b.input(f"x{i}", dtype, x.shape), encoding) for i, x in enumerate(arrays)]
    whole = b.concat([quantized.look_up(b, x, table, encoding).value for x in sources], 1)
    with using(isa):
        (got,) = Program(b.graph([whole])).run(tuple(arrays))
    np.testing.assert_array_equal(got, table[np.hstack(arrays).astype(int) - encoding.least], strict=True)


@pytest.mark.parametrize("isa", ALL_SETS, ids=lambda isa: f"{isa.architecture} {isa.name}")
def test_they_compile_for_every_set_and_call_nothing(isa):
    tile = best_tile(1, 64, 2 * isa.lanes, 64, Arithmetic.PAIRS, host_target(isa))
    for kernel in (
        TypedKernel(LookUpBytes(NHWC), "uint8", ("uint8", "uint8")),
        TypedKernel(IntegerProduct(tile, Y), "int32", ("int16", "int16")),
        TypedKernel(Spread(TileShape((4, 4), (3, 3)), 5, Arithmetic.PAIRS, None), "uint8", ("uint8",)),
    ):
        assert not undefined_symbols(compile_object(isa, kernel, LINUX))
