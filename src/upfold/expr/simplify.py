"""Merge chains of constant scales and shifts within an expression."""

from upfold.expr.affine import Affine, multiply_add
from upfold.expr.core import Apply, Expr, Operand, Primitive, Scalar, interpret, nodes


def simplify(root: Expr, operand_count: int) -> Expr:
    """Each chain becomes one `x * a + b` at most, so a division by a constant becomes a product.

    `x + x * s` stays: it is one fused operation, and `x * (1 + s)` is two. An expression that rounds
    stays as it is written, since the last bit of an argument can decide its result.
    """
    if any(isinstance(node, Apply) and node.primitive in ("round", "settled") for node in nodes(root)):
        return root
    chains: dict[Expr, tuple[Expr, Affine]] = {}

    def rebuild(primitive: Primitive, arguments: list[Expr]) -> Expr:
        match arguments:
            case [x, Scalar(constant)] | [Scalar(constant), x]:
                start, before = chains.get(x, (x, Affine()))
                affine = before.then(primitive, constant, x is not arguments[0])
                if affine is not None and affine.keeps_precision():
                    scale, shift = float(affine.scale), float(affine.shift)
                    merged = multiply_add(
                        start, None if scale == 1 else Scalar(scale), None if shift == 0 else Scalar(shift)
                    )
                    chains[merged] = (start, affine)
                    return merged
        return Apply(primitive, tuple(arguments))

    operands: list[Expr] = [Operand(index) for index in range(operand_count)]
    return interpret(root, operands, Scalar, rebuild)
