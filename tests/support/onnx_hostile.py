"""Small files that ask for far too much, and large ones that are valid."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx_sketch import Sketch

from upfold.support.limits import MOST_CONNECTIONS, MOST_NODES

SIDE = 2**17


def _repeated(sketch, op_type, x, count, inputs=1, **attributes):
    for _ in range(count):
        x = sketch.node(op_type, *[x] * inputs, **attributes)
    return x


def _filled(sketch, *shape):
    return sketch.node("ConstantOfShape", shape)


def _shared_weight(s):
    x, weight = s.input(1, 1024, 1, 1), _filled(s, 1024, 1024, 1, 1)
    for _ in range(2000):
        x = s.node("Mul", s.node("Conv", x, weight), 2.0)
    return x


# Each makes a tensor of a sketch.
GIANTS = {
    "ConstantOfShape": lambda s: _filled(s, SIDE, SIDE),
    "Expand": lambda s: s.node("Expand", [1.0], [SIDE, SIDE]),
    "Tile": lambda s: s.node("Tile", [[1.0]], [SIDE, SIDE]),
    "Range": lambda s: s.node("Range", 0, 2**40, 1),
    "Add": lambda s: s.node("Add", _filled(s, SIDE, 1), _filled(s, SIDE)),
    "Sum": lambda s: s.node("Sum", _filled(s, SIDE, 1), _filled(s, SIDE)),
    "Gather": lambda s: s.node("Gather", _filled(s, 1, SIDE), s.node("Expand", [0], [SIDE])),
    "Concat": lambda s: s.node("Concat", *[_filled(s, 2**20)] * 5000, axis=0),
    "Gemm": lambda s: s.node("Gemm", _filled(s, SIDE, 1), _filled(s, SIDE, 1), transB=1),
    "MatMul": lambda s: s.node("MatMul", _filled(s, SIDE, 0), _filled(s, 0, SIDE)),
    "slow MatMul": lambda s: s.node("MatMul", *[_filled(s, 4096, 4096)] * 2),
    "ReduceSum": lambda s: s.node("ReduceSum", s.node("Reshape", [], [0, SIDE, SIDE], allowzero=1), [0]),
}


def _with(build):
    sketch = Sketch()
    return sketch.model(build(sketch))


def _sparse():
    model = onnx.load_from_string(_with(lambda s: s.node("Add", s.input(1), "sparse")))
    values, indices = (
        numpy_helper.from_array(np.ones(1, "f"), "sparse"),
        numpy_helper.from_array(np.array([0])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [SIDE, SIDE]))
    return model.SerializeToString()


def calling(depth, calls=1, last="Neg"):
    """Each of so many functions calls the next so many times."""
    model = onnx.load_from_string(_with(lambda s: s.node("f0", s.input(2), domain="own")))
    model.opset_import.add(domain="own", version=1)
    for level in range(depth):
        kind = f"f{level + 1}" if level + 1 < depth else last
        domain = "own" if kind.startswith("f") else ""
        nodes = [helper.make_node(kind, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)]
        model.functions.append(
            helper.make_function("own", f"f{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import)
        )
    return model.SerializeToString()


def _sized(number, contents):
    """A field of a message, for what protobuf would not write."""
    length = TensorProto(dims=[len(contents)]).SerializeToString()[1:]
    return bytes([number << 3 | 2]) + length + contents


def _nested(depth):
    graph = b""
    for _ in range(depth):
        graph = _sized(1, _sized(4, b"If") + _sized(5, _sized(6, graph)))
    return _sized(7, graph)


def refused_files():
    """Each file's name, its bytes, and words from its refusal."""
    valid = _with(lambda s: s.node("Neg", s.input(2)))
    words = {"slow MatMul": "over constants"}
    words |= dict.fromkeys(["ConstantOfShape", "Expand", "Tile"], "bytes of uniform constants")
    for name, build in GIANTS.items():
        yield name, _with(build), words.get(name, "bytes of computed constants")
    yield "sparse", _sparse(), "bytes of computed constants"
    yield "nodes", valid + _sized(7, _sized(1, b"") * MOST_NODES), "100,001 nodes"
    yield "millions of nodes", valid + _sized(7, _sized(1, b"") * 3_000_000), "3,000,001 nodes"
    yield "tensors", valid + _sized(7, _sized(5, b"") * MOST_CONNECTIONS), "tensors, and the limit"
    yield "inputs", valid + _sized(7, _sized(1, _sized(1, b"x0") * MOST_CONNECTIONS)), "inputs and outputs"
    yield "doubling functions", calling(40, calls=2), "with those of subgraphs and functions"
    yield "deep functions", calling(3000), "levels of functions"
    yield "endless function", calling(3, last="f0"), "calls itself"
    yield "deep subgraphs", valid + _nested(3000), "not an ONNX model"
    scaled = _with(lambda s: s.node("Resize", s.input(1), "", _filled(s, 2**26)))
    yield "scales", scaled, "values for scales"
    yield "shared weight", _with(_shared_weight), "bytes of computed constants"


def loadable_files():
    """Those whose cost lay in how upfold looked at them."""
    yield _with(lambda s: s.conv(s.node("Resize", s.input(1, 2, 1, 1), "", [1.0, 1, 9e4, 9e4]), 2, 2, (3, 3)))
    yield _with(
        lambda s: s.node(
            "Gather",
            s.input(9),
            _repeated(s, "Concat", s.node("Shape", s.input("n")), 40, inputs=2, axis=0),
        )
    )


def long_chain(count):
    """It gives its input back, by way of `count` nodes for each of several rewrites."""
    s = Sketch()
    x = s.input(1, 2, 2, 2)
    same, one, none = s.constant(np.eye(2).reshape(2, 2, 1, 1)), s.constant(1.0), s.constant([0] * 8)
    for _ in range(count):
        x = s.node("Conv", x, same)
    for _ in range(count):
        x = s.node("Mul", x, one)
    for _ in range(count // 4):
        x = s.node("Pad", x, none)
    x = s.node("QuantizeLinear", _repeated(s, "Relu", x, count), one)
    s.nodes.reverse()
    return s.model(x)
