"""Elementwise expressions as OpenCL C."""

from collections.abc import Sequence

from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.values import Value, as_value, call, multiply_add, number, select
from upfold.ir.expr.core import Expr, Primitive, interpret

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Added to a small whole number, this leaves it in the float's last bits.
_WHOLE = 1.5 * 2**_MANTISSA_BITS

_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "round": "rint", "div": "divide"}


def compute(k: Builder, expr: Expr, operands: Sequence[Value]) -> Value:
    products: dict[Value, Sequence[Value]] = {}

    def primitive(name: Primitive, arguments: list[Value]) -> Value:
        result = k.variable(_operate(name, arguments, products))
        if name == "sqrt" and not k.target.exact_division:
            return _mended_root(k, arguments[0], result)
        if name == "mul":
            products[result] = arguments
        return result

    return interpret(expr, [operand.to("float") for operand in operands], number, primitive)


def _mended_root(k: Builder, x: Value, root: Value) -> Value:
    """Plain OpenCL allows an error of 3 units. One of Newton's steps, on the exact remainder, removes it."""
    mended = k.variable(root + call("divide", "float", call("fma", "float", -root, root, x), root + root))
    return k.variable(select(call("isfinite", "bool", mended), mended, root))


def _operate(name: Primitive, arguments: list[Value], products: dict[Value, Sequence[Value]]) -> Value:
    match name, arguments:
        case "add" | "sub", [x, y] if x in products:
            a, b = products[x]
            return multiply_add(a, b, y if name == "add" else -y)
        case "add" | "sub", [x, y] if y in products:
            a, b = products[y]
            return multiply_add(a if name == "add" else -a, b, x)
        case "add", [x, y]:
            return x + y
        case "sub", [x, y]:
            return x - y
        case "mul", [x, y]:
            return as_value(x * y)
        case "where_less", [x, y, then, otherwise]:
            return select(x < y, then, otherwise)
        case "settled", [x]:
            return x
        case "pow2", [x]:
            return ((x + number(_WHOLE + _EXPONENT_BIAS)).bits_as("uint") << _MANTISSA_BITS).bits_as("float")
        case "exponent", [x]:
            return ((x.bits_as("int") >> _MANTISSA_BITS) - _EXPONENT_BIAS).to("float")
    return call(_FUNCTIONS[name], "float", *arguments)
