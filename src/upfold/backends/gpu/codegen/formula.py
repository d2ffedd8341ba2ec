"""Elementwise expressions as C."""

from collections.abc import Sequence
from functools import lru_cache

from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.values import C_TYPES, Value, call, literal, number, select
from upfold.ir.expr.core import Apply, Expr, Operand, interpret, nodes

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Added to a small whole number, this leaves it in the float's last bits.
_WHOLE = 1.5 * 2**_MANTISSA_BITS

_FUNCTIONS = {"abs": "fabs", "round": "rint", "remainder": "fmod"} | {
    f: f for f in ("sqrt", "floor", "sin", "cos")
}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shift_left": "<<"}
_DIVIDING = {"div": "/", "quotient": "/", "remainder": "%", "shift_right": ">>"}
_ROUGH = {"div": "rough_divide", "sin": "rough_sin"}
_CONTINUOUS = ("sin", "add", "sub", "mul", "div", "abs", "where_less", "settled")
_LENGTHS, _ROUGH_LENGTH = {"settled": 0, "div": 12, "sqrt": 12, "sin": 90, "cos": 90, "remainder": 90}, 5
_OPERATORS = _WRAPPING | _DIVIDING | {"less": "<", "equal": "==", "and": "&", "or": "|", "xor": "^"}


def compute(k: Builder, expr: Expr, operands: Sequence[Value], rough: bool = False) -> Value:
    """If it may be `rough`, divisions and sines err by a few units, unless the result could then jump."""
    products: dict[Value, Sequence[Value]] = {}
    quick = _harmless(expr) if rough else ()

    def primitive(node: Apply, arguments: list[Value]) -> Value:
        if node in quick:
            return k.variable(call(_ROUGH[node.primitive], "float", *arguments))
        result = k.variable(_operate(node, arguments, products))
        if node.type == "float32" and node.primitive == "sqrt" and not k.target.exact_division:
            return _mended_root(k, arguments[0], result)
        if node.type == "float32" and node.primitive == "mul":
            products[result] = arguments
        return result

    return interpret(
        expr, lambda x: operands[x.index].to(C_TYPES[x.type]), lambda x: literal(x.value, x.type), primitive
    )


def instruction_count(expr: Expr, rough: bool) -> int:
    """About how long its code is."""
    quick = _harmless(expr) if rough else ()
    applied = (node for node in nodes(expr) if isinstance(node, Apply))
    return sum(_ROUGH_LENGTH if node in quick else _LENGTHS.get(node.primitive, 1) for node in applied)


@lru_cache(maxsize=16)
def _harmless(expr: Expr) -> frozenset[Expr]:
    """The divisions and sines that depend on operand 0, and are then only added, multiplied or clamped."""
    tainted: set[Expr] = set()
    sensitive: set[Expr] = set()
    for node in nodes(expr):
        if (
            node.index == 0
            if isinstance(node, Operand)
            else isinstance(node, Apply) and tainted.intersection(node.arguments)
        ):
            tainted.add(node)
    applied = [node for node in nodes(expr) if isinstance(node, Apply)]
    for node in reversed(applied):
        if node in sensitive or node.primitive not in _CONTINUOUS:
            sensitive.update(node.arguments)
        elif node.primitive == "where_less":
            sensitive.update(set(node.arguments[:2]) - set(node.arguments[2:]))
    return frozenset(
        node
        for node in applied
        if node.primitive in _ROUGH and node.type == "float32" and node in tainted - sensitive
    )


def _mended_root(k: Builder, x: Value, root: Value) -> Value:
    """Plain OpenCL allows an error of 3 units. One of Newton's steps, on the exact remainder, removes it."""
    mended = k.variable(root + call("divide", "float", call("fma", "float", -root, root, x), root + root))
    return k.variable(select(call("isfinite", "bool", mended), mended, root))


def _operate(node: Apply, arguments: list[Value], products: dict[Value, Sequence[Value]]) -> Value:
    name, kind = node.primitive, C_TYPES[node.type]
    match name, arguments:
        # The functions' errors count on one rounding, which `mad` does not promise.
        case "add" | "sub", [x, y] if x in products:
            a, b = products[x]
            return call("fma", kind, a, b, y if name == "add" else -y)
        case "add" | "sub", [x, y] if y in products:
            a, b = products[y]
            return call("fma", kind, a if name == "add" else -a, b, x)
        case "div", [x, y] if kind == "float":
            return call("divide", kind, x, y)
        case "where", [condition, then, otherwise]:
            return select(condition, then, otherwise)
        case "where_less", [x, y, then, otherwise]:
            return select(x < y, then, otherwise)
        case "convert" | "settled", [x]:
            return x.to(kind)
        case "bits", [x]:
            return x.bits_as(kind)
        case "pow2", [x]:
            return ((x + number(_WHOLE + _EXPONENT_BIAS)).bits_as("uint") << _MANTISSA_BITS).bits_as("float")
        case _, [x, y] if name in _WRAPPING and kind in ("int", "long"):  # C lets only unsigned ones overflow
            return x.to(f"u{kind}").binary(_WRAPPING[name], y.to(f"u{kind}")).bits_as(kind)
    if node.is_float and name in _FUNCTIONS:
        return call(_FUNCTIONS[name], kind, *arguments)
    return arguments[0].binary(_OPERATORS[name], arguments[1], kind)
