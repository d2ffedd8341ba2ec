"""Ways to damage an ONNX model. Each takes a `random.Random` and changes the model in place."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from upfold.frontends.onnx.operators import OPERATORS

KINDS = sorted(OPERATORS)
SMALL = [-3, -2, -1, -1, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7]
HUGE = [2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
NUMBERS = [0.0, 0.25, 0.5, 1.0, -1.0, 1.5, 2.0, 3.0, 1e3, np.inf, -np.inf, np.nan]
WORDS = {
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    "mode": ["nearest", "linear", "cubic", "constant", "edge", "reflect", "wrap", "DCR", "CRD"],
    "nearest_mode": ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
    "coordinate_transformation_mode": ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"],
    "keep_aspect_ratio_policy": ["stretch", "not_larger", "not_smaller"],
    "approximate": ["none", "tanh"],
}


def mutated(rng, seed):
    """The bytes of a copy with one to three faults."""
    model = onnx.ModelProto.FromString(seed.SerializeToString())
    if rng.random() < 0.2:
        return _damaged_bytes(rng, model.SerializeToString())
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3])):
        rng.choice(_MUTATIONS)(rng, model)
    return model.SerializeToString()


def _damaged_bytes(rng, data):
    data, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[place : place + rng.choice([1, 4, len(data)])]
        case 1:
            data[place:place] = rng.randbytes(rng.randrange(1, 4))
        case _:
            data[place] = rng.choice([rng.randrange(8), rng.randrange(256), data[place] ^ 1])
    return bytes(data)


def _integer(rng):
    return rng.choice(HUGE if rng.random() < 0.08 else SMALL)


def _edit(rng, values, new):
    """Replaces, adds or drops an item of a list."""
    choice = rng.random()
    if values and choice < 0.75:
        values[rng.randrange(len(values))] = new
    elif values and choice < 0.87:
        del values[rng.randrange(len(values))]
    else:
        values.insert(rng.randint(0, len(values)), new)


def _name(rng, graph):
    names = [value.name for value in (*graph.input, *graph.initializer)]
    return rng.choice([*names, *(name for node in graph.node for name in node.output), "", "x0#1"])


def _change_attribute(rng, model):
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    if attributes:
        _fill(rng, rng.choice(attributes))


def _fill(rng, attribute):
    match attribute.type:
        case attribute.INT:
            attribute.i = _integer(rng)
        case attribute.INTS:
            _edit(rng, attribute.ints, _integer(rng))
        case attribute.FLOAT:
            attribute.f = rng.choice(NUMBERS)
        case attribute.FLOATS:
            _edit(rng, attribute.floats, rng.choice(NUMBERS))
        case attribute.STRING:
            attribute.s = rng.choice([*WORDS.get(attribute.name, []), "?"]).encode()
        case attribute.TENSOR:
            _edit(rng, attribute.t.dims, _integer(rng))


def _add_attribute(rng, model):
    """One that some version of the operator has."""
    node = rng.choice(model.graph.node)
    version = rng.choice([9, 12, 18, 24])
    known = (
        onnx.defs.get_schema(node.op_type, version).attributes if onnx.defs.has(node.op_type, version) else {}
    )
    if unset := sorted(known.keys() - {attribute.name for attribute in node.attribute}):
        name = rng.choice(unset)
        attribute = node.attribute.add(name=name, type=int(known[name].type))
        if attribute.type == attribute.INTS:
            attribute.ints[:] = rng.choices([1, 2], k=4 if name == "pads" else 2)
        _fill(rng, attribute)


def _break_attribute(rng, model):
    attributes = rng.choice(model.graph.node).attribute
    if not attributes:
        return
    attribute = rng.choice(attributes)
    match rng.randrange(4):
        case 0:
            attribute.type = rng.randrange(15)
        case 1:
            attributes.append(attribute)
        case _:
            attributes.remove(attribute)


def _change_constant(rng, model):
    """It stays a valid tensor, with another value, shape or type."""
    if not model.graph.initializer:
        return
    tensor = rng.choice(model.graph.initializer)
    try:
        values = numpy_helper.to_array(tensor).copy()
    except Exception:  # an earlier mutation broke it
        return
    choice = rng.random()
    with np.errstate(all="ignore"):
        if choice < 0.55 and values.size:
            new = rng.choice(NUMBERS) if values.dtype.kind == "f" else _integer(rng)
            values.flat[rng.randrange(values.size)] = np.array(new).astype(values.dtype)
        elif choice < 0.85:
            shape = list(values.shape)
            _edit(rng, shape, rng.choice([0, 1, 1, 2, 3, 4]))
            values = np.resize(values, shape)
        else:
            values = values.real.astype(
                rng.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?", "c8"])
            )
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _break_constant(rng, model):
    if not model.graph.initializer:
        return
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(5):
        case 0:
            tensor.data_type = rng.randrange(30)
        case 1:
            tensor.raw_data = tensor.raw_data[: rng.randrange(5)]
        case 2:
            tensor.data_location = TensorProto.EXTERNAL
        case 3:
            tensor.name = _name(rng, model.graph)
        case _:
            _edit(rng, tensor.dims, _integer(rng))


def _change_input(rng, model):
    value = rng.choice(model.graph.input)
    declared = value.type.tensor_type
    sizes = [axis.dim_value or None for axis in declared.shape.dim]
    match rng.randrange(8):
        case 0:
            declared.elem_type = rng.randrange(30)
        case 1:
            declared.ClearField("shape")
        case 2:
            value.ClearField("type")
        case _:
            _edit(rng, sizes, rng.choice([_integer(rng), None]))
            value.CopyFrom(helper.make_tensor_value_info(value.name, declared.elem_type, sizes))


def _rewire(rng, model):
    node = rng.choice(model.graph.node)
    _edit(rng, rng.choice([node.input, node.input, node.output]), _name(rng, model.graph))


def _change_ends(rng, model):
    name, values = _name(rng, model.graph), rng.choice([model.graph.input, *[model.graph.output] * 3])
    rng.choice([values.add, lambda: values[0]])().name = name


def _change_operator(rng, model):
    rng.choice(model.graph.node).op_type = rng.choice(KINDS)


def _change_opset(rng, model):
    model.opset_import[0].version = rng.choice([*range(-1, 32), 2**40])


def _shuffle(rng, model):
    model.graph.node.sort(key=lambda _: rng.random())


_MUTATIONS = [
    *[_change_attribute, _add_attribute, _change_constant] * 3,
    *[_change_input, _rewire, _change_operator] * 2,
    *(_break_attribute, _break_constant, _change_ends, _change_opset, _shuffle),
]
