"""Every kind of kernel compiles with NVRTC, for each generation that has instructions of its own."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tensor_core_samples
from cuda_stand_in import standing_in
from graphs import built, conv, normal
from oclgrind_samples import DOUBLING, GRAPH, GROUPED, OTHERS
from onnx import parser
from opencl_samples import attention
from position_samples import sample
from problems import LAYOUTS, with_dtype

import upfold
from upfold.backends.gpu import compiler
from upfold.backends.gpu.drivers import program as shared
from upfold.backends.gpu.drivers.cuda import fingerprint, nvrtc
from upfold.backends.gpu.drivers.cuda.program import Program
from upfold.backends.gpu.kernels.movement import byte_copy
from upfold.backends.gpu.lowering import nodes
from upfold.backends.gpu.target import cuda_target
from upfold.ir.composites.recurrent import Layer, gru
from upfold.ir.expr.functions import floor
from upfold.ir.expr.trigonometry import sin
from upfold.ir.ops.look_up import LookUp
from upfold.ir.ops.recurrence import Recurrence
from upfold.ir.passes import optimize
from upfold.ir.values import constant
from upfold.support.types import Numerics

TURING, AMPERE, HOPPER = TARGETS = [
    cuda_target("T4", 75, 40, 64 << 10),
    cuda_target("A100", 80, 108, 163 << 10),
    cuda_target("H100", 90, 132, 227 << 10),
]


def by_capability(*targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: f"sm_{target.capability}")


def compile_all(kernels, target):
    assert kernels
    for kernel in kernels:
        assert kernel.local_bytes <= target.local_bytes and kernel.threads <= target.most_threads
        assert nvrtc.cached_cubin(kernel.source, target.capability).startswith(b"\x7fELF")


@contextmanager
def compiling(target):
    """Compiles the kernels of all that is explained in the block."""
    kernels = []

    def compile_graph(*arguments):
        executable = compiler.compile_graph(*arguments)
        kernels.extend(executable.kernels)
        return executable

    with standing_in(target), mock.patch.object(shared, "compile_graph", compile_graph):
        yield kernels
    compile_all(kernels, target)


def explain(function, shape, dtype="float32", precision="float32"):
    Program(optimize(built(function, shape, dtype=dtype)), Numerics(precision=precision)).explain([shape])


@by_capability(*TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_layers(target, dtype):
    with compiling(target):
        for turn, problem in enumerate([DOUBLING, GROUPED, *OTHERS]):
            problem = with_dtype(replace(problem, layout=LAYOUTS[turn % 2]), dtype)
            problem.layer(device="cuda").explain(problem.x.shape, dtype)


@by_capability(AMPERE, HOPPER)
@pytest.mark.parametrize("precision", ["tfloat32", "float16", "bfloat16"])
def test_networks_at_each_precision(target, precision):
    with compiling(target):
        explain(attention, (2, 70, 8), precision=precision)
        explain(lambda b, x: conv(b, conv(b, x, 128, 3), 128, 1), (8, 64, 40, 40), precision=precision)
        explain(lambda b, x: conv(b, conv(b, x, 512, 3), 64, 3), (1, 512, 7, 7), precision=precision)


@by_capability(AMPERE, HOPPER)
def test_every_other_kind_of_kernel(target):
    table, memory = constant(np.arange(256).astype(np.int8)), Layer(normal(1, 105, 3), normal(1, 105, 35))
    emitters = {kind: mock.Mock(wraps=emit) for kind, emit in nodes._KERNELS.items()}
    with compiling(target), mock.patch.dict(nodes._KERNELS, emitters):
        for dtype in ("float32", "float64", "int64"):
            graph, arrays = sample(dtype)
            Program(graph).explain([array.shape for array in arrays], (21,))
        upfold.load(parser.parse_model(GRAPH).SerializeToString(), device="cuda").explain({"x": (1, 4, 5, 7)})
        OTHERS[2].layer(device="cuda").explain(OTHERS[2].x.shape)
        explain(attention, (1, 5, 8))
        explain(lambda b, x: b.add(LookUp(), x, table), (2, 35), "int8")
        explain(lambda b, x: [*gru(b, x, memory, linear_before_reset=False)], (3, 2, 3))
    # With clusters, a recurrence has a kernel that is not in the table.
    unused = {kind for kind, emit in emitters.items() if not emit.called}
    assert unused <= ({Recurrence} if target.dialect.has_clusters else set())


@by_capability(AMPERE, HOPPER)
def test_attention_and_products_of_two_tensors(target):
    def only_explain(_, function, shapes, precision, *ignored, **options):
        Program(optimize(built(function, *shapes)), Numerics(precision=precision)).explain(shapes)

    with compiling(target), mock.patch.object(tensor_core_samples, "check", only_explain):
        tensor_core_samples.attention(Program)
        tensor_core_samples.dots(Program)
        tensor_core_samples.statistics_of_rows_and_pictures(Program)


@by_capability(AMPERE, HOPPER)
def test_64_bit_offsets_and_the_drivers_own_kernels(target):
    with compiling(target), mock.patch.object(compiler, "_needs_64_bits", lambda graph, specializer: True):
        for problem in (DOUBLING, *OTHERS[1:3]):
            problem.layer(device="cuda").explain(problem.x.shape)
    compile_all([byte_copy(target), fingerprint._kernel(target)], target)


@pytest.mark.parametrize(
    ("precision", "then", "is_rough"),
    [("float16", lambda x: x, True), ("float16", floor, False), ("float32", lambda x: x, False)],
)
def test_a_sine_between_layers_is_rough_only_where_that_cannot_show(precision, then, is_rough):
    def snake(b, x):
        y = conv(b, x, 8, 1)
        square = b.map(lambda wave: wave * wave, b.map(sin, b.map(lambda y: y * 3, y)))
        return conv(b, b.map(lambda y, square: then(y + square), y, square), 8, 1)

    with compiling(HOPPER) as kernels:
        explain(snake, (1, 8, 40), precision=precision)
    assert any("= rough_sin(" in kernel.source for kernel in kernels) == is_rough


def test_a_kernel_is_compiled_once_and_a_failure_tells_why():
    source = byte_copy(AMPERE).source
    cubin = nvrtc.cached_cubin(source, 80)
    with mock.patch.object(nvrtc, "compile_cubin", side_effect=AssertionError):
        assert nvrtc.cached_cubin(source, 80) == cubin
    assert nvrtc.cached_cubin(source, 90) != cubin
    with pytest.raises(upfold.Error, match=r"(?s)could not compile a kernel.*nonsense"):
        nvrtc.cached_cubin("nonsense", 80)
