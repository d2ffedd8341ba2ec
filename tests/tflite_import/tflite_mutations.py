"""Random damage to a model: to its bytes, or to its structure before it is written."""

import copy
import math

import numpy as np
from tflite_sketch import Tensor, schema

_SMALL = [-2, -1, 0, 1, 2, 3, 4, 5, 8]
_EXTREME = [-(2**31), -129, 127, 128, 255, 256, 2**16, 2**24 + 1, 2**31 - 1]
_REALS = [0.0, -1.0, 1e-45, 1e-30, 1e30, 3e38, math.inf, math.nan]
_TYPES = ["FLOAT32", "FLOAT16", "INT32", "INT64", "UINT8", "INT8", "INT16", "BOOL"]


def mutant(s, random):
    """The bytes of the sketch `s` after a few changes, and a description of them."""
    if random.random() < 0.2:
        return _with_changed_bytes(s.bytes(), random)
    s.graph = random.choice([graph for graph in s.model.subgraphs if graph.operators])
    changes = [random.choice(_CHANGES)(s, random) for _ in range(random.choice([1, 1, 1, 2, 3]))]
    try:
        return s.bytes(), changes
    except (TypeError, OverflowError):  # a number that its field cannot hold
        return b"", changes


def _with_changed_bytes(data, random):
    changed, changes = bytearray(data), []
    for _ in range(random.choice([1, 1, 2, 4])):
        position = random.randrange(8, len(data))
        new = random.choice([random.randbytes(1), _integer(random, 0).to_bytes(4, "little", signed=True)])
        position -= position % len(new)
        changed[position : position + len(new)] = new
        changes.append(f"bytes at {position} = {new.hex()}")
    return bytes(changed), changes


def _integer(random, old):
    near = [old - 1, old + 1, 2 * old] if abs(old) < 2**30 else _SMALL
    return random.choice(random.choice([_SMALL, _SMALL, near, near, _EXTREME]))


def _like(random, old):
    """Another value for a field that holds `old`."""
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return _integer(random, old)
    if isinstance(old, float):
        return random.choice([random.choice(_REALS), old * random.choice([0.3, 1.1, 4])])
    items = list(old or [])
    index, action = random.randrange(len(items) or 1), random.randrange(10)
    if not items or action == 0:
        items.insert(index, items[index] if items and random.random() < 0.5 else 1)
    elif action == 1:
        del items[index]
    elif action == 2:
        random.shuffle(items)
    elif action == 3:
        items = random.choice([[], items[:1], [1] * 70])
    else:
        items[index] = _like(random, items[index])
    return items


def _change_field(random, table, fields=None):
    if table is None:
        return "nothing"
    field = random.choice(fields or list(vars(table)))
    setattr(table, field, _like(random, getattr(table, field)))
    return f"{type(table).__name__}.{field} = {getattr(table, field)}"


def _option(s, random):
    operator = random.choice(s.graph.operators)
    if later := operator.builtinOptions2:
        return _change_field(random, later, [field for field in vars(later) if field != "name"])
    return _change_field(random, operator.builtinOptions)


def _options_of_another_type(s, random):
    operator, kind = random.choice(s.graph.operators), random.choice(["Add", "Pool2D", "Gather", "Softmax"])
    operator.builtinOptions = getattr(schema, f"{kind}OptionsT")()
    operator.builtinOptionsType = random.choice([0, getattr(schema.BuiltinOptions, f"{kind}Options")])
    return f"options {operator.builtinOptionsType}, {_change_field(random, operator.builtinOptions)}"


def _wiring(s, random):
    return _change_field(random, random.choice([s.graph, *s.graph.operators * 2]), ["inputs", "outputs"])


def _operator_code(s, random):
    code = random.choice(s.model.operatorCodes)
    code.builtinCode = random.randrange(162)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    return f"operator code {code.builtinCode}"


def _tensor_field(s, random):
    tensor = random.choice(s.graph.tensors)
    return f"{tensor.name}: {_change_field(random, tensor, ['shape'] * 6 + ['buffer', 'isVariable', 'type'])}"


def _quantization(s, random):
    tensor = random.choice([it for it in s.graph.tensors if it.quantization] or s.graph.tensors)
    fields = ["scale", "scale", "zeroPoint", "zeroPoint", "quantizedDimension"]
    return f"{tensor.name}: {_change_field(random, tensor.quantization, fields)}"


def _sparsity(s, random):
    sparsity = next((it.sparsity for it in s.graph.tensors if it.sparsity), None)
    if sparsity is None:
        return _option(s, random)
    level = random.choice(sparsity.dimMetadata)
    tables = [(sparsity, ["traversalOrder", "blockMap"]), (level, ["format", "denseSize"])]
    return _change_field(random, *random.choice([*tables, (level.arraySegments,), (level.arrayIndices,)]))


def values_of(model, tensor):
    """A constant's values, or None if they no longer fit it."""
    name = next((name for name in _TYPES if getattr(schema.TensorType, name) == tensor.type), None)
    data = model.buffers[tensor.buffer].data if 0 < tensor.buffer < len(model.buffers) else None
    if name is None or data is None or data.size % np.dtype(name.lower()).itemsize:
        return None
    return data.view(name.lower())


def _store(s, tensor, values):
    s.model.buffers[tensor.buffer].data = np.frombuffer(values.tobytes(), np.uint8)


def _constant(s, random):
    """Changes a value, or the shape, and keeps the constant sound in itself."""
    constants = [(it, values) for it in s.graph.tensors if (values := values_of(s.model, it)) is not None]
    if not constants:
        return _tensor_field(s, random)
    tensor, values = random.choice(constants)
    if values.size and random.random() < 0.6:
        values, index = values.copy(), random.randrange(values.size)
        values[index] = np.array(_like(random, values[index].item())).astype(values.dtype)
        _store(s, tensor, values)
        return f"{tensor.name}[{index}] = {values[index]}"
    tensor.shape = _like(random, tensor.shape)
    if 0 <= math.prod(tensor.shape) < 10_000:
        _store(s, tensor, np.resize(values, math.prod(tensor.shape)))
    return f"{tensor.name} resized to {tensor.shape}"


def _types(s, random):
    """Converts one tensor, or all of its type."""
    chosen, name = random.choice(s.graph.tensors), random.choice(_TYPES)
    tensors = random.choice([[chosen], [it for it in s.graph.tensors if it.type == chosen.type]])
    encoding = schema.QuantizationParametersT(scale=[0.05], zeroPoint=[random.choice([0, 3])])
    for tensor in tensors:
        if (values := values_of(s.model, tensor)) is not None:
            _store(s, tensor, values.astype(name.lower()))
        tensor.type = getattr(schema.TensorType, name)
        tensor.quantization = tensor.quantization or (copy.deepcopy(encoding) if "8" in name else None)
    return f"{[tensor.name for tensor in tensors]} as {name}"


def _input_made_constant(s, random):
    if not s.inputs or not s.graph.inputs or not 0 <= s.graph.inputs[0] < len(s.graph.tensors):
        return "nothing"
    s.graph.tensors[s.graph.inputs.pop(0)].buffer = s[s.constant(s.inputs.pop(0))].buffer
    return "the input made constant"


def _free_sizes(s, random):
    tensor = Tensor(random.choice(s.graph.inputs or [0]) % len(s.graph.tensors))
    s.free(tensor, *random.choice([[0], [1], [-1 % (len(s[tensor].shape) or 1)], [0, 1, 2]]))
    return f"{s[tensor].name} as {s[tensor].shapeSignature}"


def _another_operator(s, random):
    """Moves the values of any tensor, and makes them an output too. The shape declared for them is false."""
    x, outputs = Tensor(random.randrange(len(s.graph.tensors))), s.graph.outputs
    rank = len(s[x].shape)
    name, arguments, options = random.choice(
        [
            ("RESHAPE", [random.choice([[-1], [2, -1], [1, -1, 2, 1]])], None),
            ("CONCATENATION", [x], ("Concatenation", {"axis": random.randrange(-1, 2)})),
            ("PACK", [x], ("Pack", {"valuesCount": 2, "axis": random.randrange(-1, 2)})),
            ("SLICE", [[0] * rank, [random.choice([1, -1]) for _ in range(rank)]], None),
            ("PAD", [[[random.randrange(2), 1]] * rank], None),
            ("GATHER", [random.choice([0, [0, 0]])], ("Gather", {"axis": random.randrange(-1, 2)})),
            ("REDUCE_MAX", [[random.randrange(-1, 2)]], ("Reducer", {})),
        ]
    )
    y = s.tensor(s[x].shape)
    s[y].type, s[y].quantization = s[x].type, copy.deepcopy(s[x].quantization)
    s.apply(name, [x, *arguments], y, options)
    s.graph.outputs += outputs
    return f"{name} of t{x.index}, {arguments}, {options}"


_CHANGES = [
    *[_option, _constant, _tensor_field, _quantization, _types, _free_sizes] * 3,
    *[_wiring, _operator_code, _sparsity, _another_operator] * 2,
    _options_of_another_type,
    _input_made_constant,
]
