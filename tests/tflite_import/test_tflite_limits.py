"""Small files that ask for much are refused quickly, and in little memory."""

import numpy as np
from processes import run_python
from tflite_loop_samples import loop
from tflite_sketch import Sketch, Tensor, schema, sparse_level

from upfold.support.limits import MOST_NODES


def outputs_of_all_operators(s):
    s.graph.outputs = [operator.outputs[0] for operator in s.graph.operators]


def too_many_operators(s):
    s.apply("RELU", [s.input(4)], (4,))
    s.graph.operators *= MOST_NODES + 1


def operators_that_share_a_long_list(s):
    s.apply("CONCATENATION", [s.input(1)] * 1000, (1000,))
    s.graph.operators *= 10_000


def tensors_that_share_a_long_name(s):
    y = s.apply("RELU", [s.input(4)], (4,))
    s[y].name = "n" * 4000
    s.graph.tensors += [s[y]] * 300_000


def operators_that_share_many_outputs(s):
    s.apply("UNPACK", [s.input(1000)], [s.tensor(())] * 1000)
    s.graph.operators *= 5000


def tensors_that_share_a_buffer(s):
    x, first = s.input(2**21), s.constant(np.zeros(2**21, np.float32))
    for _ in range(1500):
        other = s.tensor([2**21])
        s[other].buffer = s[first].buffer
        x = s.apply("ADD", [x, other], (2**21,))


def layers_that_share_weights_of_a_false_shape(s):
    x, narrow = s.input(1, 2048), s.constant(np.zeros((2048, 2048), np.int8), zero=0)
    wide = s.apply("DEQUANTIZE", [narrow], (1, 1))
    weight = s.apply("RESHAPE", [wide, x], (1, 1), ("Reshape", {"newShape": [2048, 2048]}))
    for _ in range(600):
        x = s.apply("FULLY_CONNECTED", [x, weight], (1, 2048))


def tensors_that_share_many_scales(s):
    x = s.tensor([2**18], "int8", scale=np.ones(2**18))
    s.graph.tensors += [s[x]] * 999
    s.graph.inputs = s.graph.outputs = list(range(1000))


def sparse_zeros(s, rows=2**13):
    sparse = s.constant(s.values(1))
    s[sparse].shape = [rows, 2**13]
    levels = [sparse_level(rows, [0, 1], [0]), sparse_level(2**13, [0, 1], [0])]
    s[sparse].sparsity = schema.SparsityParametersT([0, 1], [], levels)
    s.apply("DENSIFY", [sparse], (1, 1))


def one_giant_sparse_constant(s):
    sparse_zeros(s, 2**16)


def many_sparse_constants(s, count=40):
    for _ in range(count):
        sparse_zeros(s)
    outputs_of_all_operators(s)


def more_sparse_constants_than_fit_the_memory(s):
    many_sparse_constants(s, 6)


def sparse_levels_without_end(s):
    sparse_zeros(s)
    s.graph.tensors[0].sparsity = schema.SparsityParametersT(
        list(range(1000)), [0] * 998, [sparse_level(2**13)] * 2 + [sparse_level(1)] * 998
    )


def constants_broadcast_and_used_often(s):
    square = s.apply("ADD", [s.values((256, 1)), s.values(256)], (1, 1))
    for _ in range(40):
        s.apply("CONCATENATION", [square] * 1000, (1, 1))
    outputs_of_all_operators(s)


def a_giant_range(s):
    s.apply("RANGE", [0, 2**31 - 1, 1], s.tensor([1], "int32"))


def loops_in_loops(s, x=None, depth=5):
    def step(body, counter, x):
        if depth:
            loops_in_loops(body, x, depth - 1)
        return [Tensor(body.graph.outputs[0]) if depth else x]

    loop(s, 200, [x or s.input(1)], step)


REFUSALS = {
    too_many_operators: "100,001 nodes",
    operators_that_share_a_long_list: "inputs of nodes",
    operators_that_share_many_outputs: "items in its lists",
    tensors_that_share_a_long_name: "bytes of names",
    tensors_that_share_a_buffer: "bytes of constants",
    layers_that_share_weights_of_a_false_shape: "bytes of computed constants",
    tensors_that_share_many_scales: "bytes of constants",
    one_giant_sparse_constant: "elements in one sparse constant",
    many_sparse_constants: "bytes of constants",
    more_sparse_constants_than_fit_the_memory: "not enough memory",
    sparse_levels_without_end: "indices of a sparse constant",
    constants_broadcast_and_used_often: "bytes of computed constants",
    a_giant_range: "bytes of computed constants",
    loops_in_loops: "counting every call of a subgraph",
}


class Shared:
    """A table that is written once, however often it is listed."""

    def __init__(self, table):
        self._table, self._offset = table, None

    def Pack(self, builder):
        self._offset = self._offset or self._table.Pack(builder)
        return self._offset


def with_sharing(tables):
    shared = {table: Shared(table) for table in set(tables)}
    return [shared[table] for table in tables]


def test_greedy_files_are_refused_under_caps(tmp_path):
    for greedy in REFUSALS:
        greedy(s := Sketch())
        s.graph.tensors, s.graph.operators = with_sharing(s.graph.tensors), with_sharing(s.graph.operators)
        (tmp_path / greedy.__name__).write_bytes(s.bytes())
    program = """
        import sys, upfold
        for path in sys.argv[1:]:
            try:
                print(upfold.load(path))
            except upfold.Error as error:
                print(error)
    """
    paths = [tmp_path / greedy.__name__ for greedy in REFUSALS]
    printed = run_python(program, *paths, memory=3 << 29, cpu_seconds=60, OPENBLAS_NUM_THREADS="1")
    for expected, line in zip(REFUSALS.values(), printed.splitlines(), strict=True):
        assert expected in line
