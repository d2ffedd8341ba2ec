"""The PyTorch operators that have a converter. Any other node is decomposed into them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from upfold.frontends.torch import (
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    resize,
    windowed,
)
from upfold.frontends.torch.arguments import Converter, Mismatch, bind, call_converter, signature_of
from upfold.frontends.torch.decomposition import by_name, decompose
from upfold.frontends.torch.traced import (
    DTYPES,
    example,
    first_input,
    half_type,
    is_item,
    is_runnable,
    is_tensor,
    operator_name,
    results,
    spelling,
)
from upfold.frontends.torch.translation import Results, Translation
from upfold.ir.composites import norms
from upfold.ir.expr import arithmetic, core, functions, trigonometry
from upfold.ir.expr.core import Expr
from upfold.ir.values import Value
from upfold.support.errors import Error, OutOfMemory, Unsupported

_RANKS = (1, 2, 3)

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in _RANKS}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
DROPOUTS = {f"{kind}dropout" for kind in ("", "alpha_", "feature_", "feature_alpha_")}
DROPOUTS |= {f"dropout{rank}d" for rank in _RANKS}
# These return their input's own memory whenever they can.
RESHAPES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
}
CASTS = {
    "to",
    "type",
    "type_as",
    "float",
    "bfloat16",
    "long",
    "int",
    "byte",
    "bool",
    "contiguous",
    "detach",
    "alias",
}

_FLOAT_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **{name: getattr(functions, name) for name in ("erf", "exp", "expm1", "log", "log1p", "sqrt")},
    **{name: getattr(functions, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(functions, name) for name in ("mish", "selu", "sigmoid", "silu")},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "log2": partial(elementwise.logarithm, 2),
    "log10": partial(elementwise.logarithm, 10),
    "hardsigmoid": functions.hard_sigmoid,
    "hardswish": functions.hard_swish,
    "reciprocal": lambda x: 1.0 / x,
    "relu6": lambda x: functions.clamp(x, 0.0, 6.0),
    "rsqrt": lambda x: 1.0 / functions.sqrt(x),
}
_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "abs": functions.absolute,
    "neg": operator.neg,
    "ceil": functions.ceil,
    "floor": functions.floor,
    "round": functions.nearest,
    "trunc": elementwise.truncate,
    "relu": functions.relu,
    "sign": lambda x: core.where(x > 0, 1, core.where(x < 0, -1, 0)),  # zero for NaN
    "square": lambda x: x * x,
    **dict.fromkeys(("invert", "bitwise_not"), operator.invert),
}
_TESTS: dict[str, Callable[[Expr], Expr]] = {
    "isnan": functions.is_nan,
    "isinf": functions.is_inf,
}
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": core.equal,
    "ne": lambda x, y: ~core.equal(x, y),
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BINARY: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{prefix + name: function for name, function in _BITWISE.items() for prefix in ("", "bitwise_")},
    "atan2": trigonometry.atan2,
    "hypot": elementwise.hypot,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
}
_DIVISIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("floordiv", "floor_divide"), arithmetic.floor_divide),
    **dict.fromkeys(("mod", "remainder"), arithmetic.mod),
    "fmod": arithmetic.fmod,
}


def _each(converter: Callable[..., Results], settings: Mapping[str, Any]) -> dict[str, Converter]:
    return {name: partial(converter, setting) for name, setting in settings.items()}


def _by_rank(name: str, converter: Callable[..., Results], *settings: Any) -> dict[str, Converter]:
    return {f"{name}{rank}d": partial(converter, *settings, rank) for rank in _RANKS}


_FLOAT_CONVERTERS: dict[str, Converter] = {
    **_each(elementwise.unary, _FLOAT_FUNCTIONS),
    "hardtanh": elementwise.hardtanh,
    "leaky_relu": elementwise.leaky_relu,
    "prelu": elementwise.prelu,
    "elu": elementwise.elu,
    "gelu": elementwise.gelu,
    "softplus": elementwise.softplus,
    "batch_norm": normalization.batch_norm,
    "instance_norm": normalization.instance_norm,
    "group_norm": normalization.group_norm,
    "layer_norm": normalization.layer_norm,
    "rms_norm": normalization.rms_norm,
    "normalize": normalization.normalize,
    **_each(normalization.softmax, {"softmax": norms.softmax, "log_softmax": norms.log_softmax}),
    **_each(reductions.variance, {"var": False, "std": True}),
    "linalg_vector_norm": reductions.vector_norm,
    "logsumexp": reductions.log_sum_exp,
    **{f"conv{rank}d": windowed.convolution for rank in _RANKS},
    **{f"conv_transpose{rank}d": windowed.transposed_convolution for rank in _RANKS},
    **_by_rank("max_pool", windowed.max_pool),
    **_by_rank("avg_pool", windowed.average_pool),
    **_by_rank("adaptive_max_pool", windowed.adaptive_pool, "max"),
    **_by_rank("adaptive_avg_pool", windowed.adaptive_pool, "mean"),
    "linear": products.linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), products.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), products.add_product),
    "einsum": products.einsum,
    "scaled_dot_product_attention": products.scaled_dot_product_attention,
    **_each(products.recurrent_layers, {name: name for name in RECURRENT}),
    "interpolate": resize.interpolate,
    "pixel_shuffle": movement.pixel_shuffle,
    "col2im": movement.col2im,
    "grid_sampler": indexing.grid_sampler,
    "affine_grid": indexing.affine_grid,
}
CONVERTERS: dict[str, Converter] = {
    **_FLOAT_CONVERTERS,
    **_each(elementwise.unary, _FUNCTIONS),
    **_each(elementwise.test, _TESTS),
    **_each(elementwise.compare, _COMPARISONS),
    **_each(elementwise.binary, _BINARY),
    **_each(elementwise.logical, {f"logical_{name}": function for name, function in _BITWISE.items()}),
    "logical_not": elementwise.logical_not,
    **_each(elementwise.rounded_division, _DIVISIONS),
    **dict.fromkeys(("div", "truediv"), elementwise.divide),
    "pow": elementwise.power,
    "where": elementwise.choose,
    "masked_fill": elementwise.masked_fill,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), elementwise.clamp),
    "clamp_max": elementwise.clamp_max,
    **_each(reductions.reduce, {"sum": "sum", "mean": "mean", "prod": "prod", "amax": "max", "amin": "min"}),
    **_each(reductions.any_or_all, {"any": "max", "all": "min"}),
    **_each(reductions.extreme, {"max": "max", "min": "min"}),
    **_each(reductions.arg_extreme, {"argmax": True, "argmin": False}),
    **_each(reductions.scan, {"cumsum": "add", "cumprod": "multiply"}),
    "topk": reductions.top_k,
    "sort": reductions.sort,
    "searchsorted": indexing.search_sorted,
    "bucketize": indexing.bucketize,
    **dict.fromkeys((*CASTS, "clone", "_to_copy"), movement.cast),
    **dict.fromkeys((*RESHAPES, "_unsafe_view"), movement.reshape),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), movement.expand),
    **{
        form.format(kind): partial(movement.filled, int(kind == "ones"))
        for kind in ("zeros", "ones", "empty")
        for form in ("{}", "{}_like", "new_{}")
    },
    "zero": partial(movement.filled, 0),
    **dict.fromkeys(("full", "full_like", "fill"), movement.full),
    "copy": movement.copy,
    "new_full": movement.new_full,
    **dict.fromkeys(("tensor", "scalar_tensor"), movement.tensor),
    "arange": movement.arange,
    "permute": movement.permute,
    **dict.fromkeys(("transpose", "t"), movement.transpose),
    **dict.fromkeys(DROPOUTS, movement.dropout),
    **dict.fromkeys(("cat", "concat", "concatenate"), movement.concatenate),
    "stack": movement.stack,
    "split": movement.split,
    "split_with_sizes": movement.split_with_sizes,
    "chunk": movement.chunk,
    "unbind": movement.unbind,
    "roll": movement.roll,
    "flip": movement.flip,
    "repeat": movement.repeat,
    "pad": movement.pad,
    "im2col": windowed.image_to_columns,
    "unfold": movement.unfold,
    "pixel_unshuffle": movement.pixel_unshuffle,
    "getitem": indexing.get_item,
    "setitem": indexing.set_item,
    "slice": indexing.slice_axis,
    "narrow": indexing.narrow,
    "select": indexing.select,
    "index": indexing.index,
    "index_put": indexing.index_put,
    "index_select": indexing.index_select,
    "embedding": indexing.embedding,
    "gather": indexing.gather,
    **_each(indexing.scatter, {"scatter": "replace", "scatter_add": "add"}),
}
# These order their arguments otherwise than the function of the same name does.
_OTHER_ORDERS = {torch.nn.functional.embedding, torch.nn.functional.unfold, "where"}
_OTHER_ORDERS |= {torch._C._nn.elu, torch._C._nn.elu_}
# In place, PyTorch computes these in the wider type of their operands, and only then wraps around.
_WIDENING = {*_DIVISIONS, "div", "pow", "clamp", "clip", "clamp_min", "clamp_max"}


def overwritten(node: Node) -> Node | None:
    """The tensor that the node writes its result to, if its name or a converter's parameters tell."""
    name = operator_name(node)
    if name in DROPOUTS or not is_tensor(node):
        return None
    is_alike = name in CONVERTERS and node.target not in _OTHER_ORDERS
    parameters = list(signature_of(CONVERTERS[name]).parameters)[1:] if is_alike else []
    arguments = dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)
    return first_input(node) if name != spelling(node) or arguments.get("inplace") else None


def respell(node: Node) -> None:
    """Turns a call of an ATen operator into that of its converter, if it has one, so it is not decomposed."""
    if packet := getattr(node.target, "overloadpacket", None):
        name, keywords = packet.__name__.removesuffix("_"), by_name(node.target, node.args, node.kwargs)
        if name in resize.UPSAMPLERS:
            name, keywords = "interpolate", resize.interpolate_keywords(name, keywords)
        if name.startswith("adaptive_max_pool"):
            _drop_positions(node)
        if name not in _OTHER_ORDERS and _fits(name, node.args[:1], keywords):
            node.op, node.target, node.args, node.kwargs = "call_method", name, node.args[:1], keywords
        elif name != packet.__name__:  # in place
            node.target = getattr(torch.ops.aten, name, node.target)


def _drop_positions(node: Node) -> None:
    """ATen's pool gives them too, whether or not they are used."""
    if not any(item.users for item in node.users if item.args[1] == 1):
        node.meta["example_value"] = results(node)[0]
        for item in list(node.users):
            item.target, item.args = torch.ops.aten.alias.default, (node,)


def is_decomposed(node: Node) -> bool:
    return "decomposition" in node.meta


def convert(translation: Translation, node: Node) -> None:
    """Adds what computes `node`'s value, or raises `Unsupported`. An in-place operator changes nothing."""
    if any(getattr(result, "requires_grad", False) for result in results(node)):
        raise Unsupported("gradients, which torch.no_grad() turns off")
    if node.kwargs.get("out") is not None:
        raise Unsupported("a result that is written elsewhere")
    translation.builder.labels = (node.name,)
    try:
        converted = _converted(translation, node)
        if isinstance(converted, Value) and (half := _rounding(node)):
            converted = translation.rounded(converted, half)
        translation.define(node, converted)
    except OutOfMemory:
        raise
    except Error as error:  # an operator's own check of its arguments and shapes
        raise Unsupported(str(error)) from None


def _rounding(node: Node) -> torch.dtype | None:
    """The 16-bit type that it casts to."""
    source = first_input(node) if operator_name(node) in CASTS else None
    return half_type(node) if source is not None and half_type(source) != half_type(node) else None


def _converted(translation: Translation, node: Node) -> Results:
    if not is_decomposed(node):
        try:
            if node.target not in _OTHER_ORDERS:
                return _directly(translation, node)
        except Mismatch:
            pass
        node.meta["decomposition"] = decompose(node, _fits, overwritten(node))
    decomposition = node.meta["decomposition"]
    translation.enter(decomposition.arguments)
    for step in decomposition.steps:
        translation.builder.labels = (node.name, step.name)
        translation.define(step, _directly(translation, step))
    if isinstance(decomposition.results, Node):
        return translation.tensor(decomposition.results)
    return [result and translation.tensor(result) for result in decomposition.results]


def _directly(translation: Translation, node: Node) -> Results:
    if is_item(node):
        return translation.item(node)
    if not results(node) or not all(map(is_runnable, results(node))):
        raise Unsupported("a result that is empty, or of another type or device")
    if (name := operator_name(node)) not in CONVERTERS:
        raise Mismatch("no converter")
    if name == "view" and (source := first_input(node)) and example(source).dtype != example(node).dtype:
        raise Unsupported("a view of the bits as another type")
    if name in _FLOAT_CONVERTERS and not (is_tensor(node) or name in RECURRENT):
        raise Unsupported("several results")
    if name in _FLOAT_CONVERTERS and DTYPES[results(node)[0].dtype] != "float32":
        raise Unsupported("a result that is not float32")
    if name in _WIDENING and _has_wider_operand(node):
        raise Unsupported("an operand of a wider type than the integers that it overwrites")
    return call_converter(CONVERTERS[name], translation, node)


def _has_wider_operand(node: Node) -> bool:
    result, operands = example(node), map(example, filter(is_tensor, node.all_input_nodes))
    return not result.is_floating_point() and any(
        torch.result_type(result, x) != result.dtype for x in operands
    )


def _fits(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    try:
        return name in CONVERTERS and bool(bind(CONVERTERS[name], arguments, keywords))
    except Mismatch:
        return False
