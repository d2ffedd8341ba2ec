"""What one executable serves, and that it is plain data."""

import pickle
from unittest import mock

import numpy as np
import pytest
from graphs import built, conv, normal
from opencl_samples import attention, channel_slices

from upfold.backends.gpu.drivers import program as shared
from upfold.backends.gpu.drivers.opencl import program
from upfold.ir.composites import norms
from upfold.ir.interpreter import interpret
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize
from upfold.ir.passes import optimize


def check(compiled, graph, shape):
    x = normal(*shape)
    for got, wanted in zip(compiled.run((x,)), interpret(graph, [x]), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5, strict=True)


def compilations(graph, shapes):
    compiled = program.Program(optimize(graph))
    with mock.patch.object(shared, "compile_graph", wraps=shared.compile_graph) as compiling:
        for shape in shapes:
            check(compiled, graph, shape)
    return compiling.call_count


def doubled(b, x):
    return b.add(Resize.like_torch(2, "linear", None, (2 * x.shape[2], 2 * x.shape[3]), False), x)


def shuffled(b, x, channel_major):
    return b.add(DepthToSpace(2, channel_major), conv(b, x, 12))


@pytest.mark.parametrize(
    ("ending", "copies"),
    [
        (lambda b, x, y: doubled(b, conv(b, y, 5)), [(1, 5, 5, 6)]),
        (lambda b, x, y: shuffled(b, y, False), []),
        (lambda b, x, y: b.map(lambda p, q: p + q, shuffled(b, y, True), doubled(b, x)), []),
        (
            lambda b, x, y: b.map(
                lambda p, q: p + q, doubled(b, x), conv(b, doubled(b, y), 3, 3, padding="same")
            ),
            [(1, 3, 10, 12)],
        ),
    ],
)
def test_an_enlarged_result_changes_its_order_while_it_is_small(ending, copies):
    graph = built(
        lambda b, x: ending(b, x, b.map(lambda y: y * y, conv(b, x, 8, 3, padding="same"))), (1, 3, 5, 6)
    )
    check(compiled := program.Program(optimize(graph)), graph, (1, 3, 5, 6))
    steps = [step for step in compiled.explain([(1, 3, 5, 6)]) if step.methods[0].startswith("to N")]
    assert [step.shape for step in steps[1:]] == copies


def test_an_executable_runs_after_pickling_and_holds_no_weight():
    def network(b, x):
        y = conv(b, conv(b, x, 64, 3, padding="same"), 64, 3, padding="same")
        return b.add(Resize.like_torch(2, "linear", None, (y.shape[2] + 3, 2 * y.shape[3]), False), y)

    graph = built(network, [None, 3, None, None])
    compiled = program.Program(graph)
    executable = compiled.executable(graph.signature.bind([(1, 3, 5, 6)]))
    stored = pickle.dumps(executable)
    assert b"numpy" not in stored
    assert len(stored) - sum(len(kernel.source) for kernel in executable.kernels) < 64 * 64 * 9
    with mock.patch.object(shared, "compile_graph", return_value=pickle.loads(stored)) as compiling:
        fresh = program.Program(graph)
        for shape in ((1, 3, 5, 6), (2, 3, 9, 4)):
            check(fresh, graph, shape)
    assert compiling.call_count == 1


def test_a_new_sequence_length_compiles_nothing():
    assert compilations(built(attention, [None, None, 8]), [(1, 1, 8), (2, 5, 8), (1, 70, 8), (0, 3, 8)]) == 1


def test_a_length_along_the_contiguous_axis_1_compiles_nothing():
    def network(b, x):
        return norms.softmax(b, b.reshape(x, (*x.shape, 1)), [1])

    assert compilations(built(network, [None, None]), [(2, 8), (3, 45), (1, 2)]) == 1


def test_vectors_are_aligned_at_every_size():
    assert compilations(built(channel_slices, [1, 4, None]), [(1, 4, 4), (1, 4, 5), (1, 4, 6)]) == 1


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_padding_that_depends_on_the_size_compiles_nothing(mode):
    graph = built(lambda b, x: b.add(Pad(((0, 0), (0, 0), (-x.shape[2] % 4, 1)), mode), x), [1, None, None])
    assert compilations(graph, [(1, 2, 5), (1, 3, 8), (1, 4, 6)]) == 1


def test_an_epilogue_on_padding_that_holds_anything_is_kept():
    def network(b, x):
        padded = b.add(Pad(((0, 0), (1, 2)), "empty"), b.map(lambda x: x * 2, x))
        return b.slice(b.map(lambda x: x + 1, padded), 1, 1, x.shape[1])

    graph = built(network, [None, None])
    check(program.Program(graph), graph, (3, 5))
