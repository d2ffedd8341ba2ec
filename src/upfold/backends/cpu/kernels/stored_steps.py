"""A shorter way to `clamp(round(x) + zero)`, which ends every 8-bit operator.

Adding `WHOLE` rounds, and leaves the integer in the float's last bits. Those bits are ordered as the floats
are, so they are clamped as integers, for which cores have more pipes.
"""

from dataclasses import replace

from upfold.backends.cpu.llvm.values import WHOLE
from upfold.ir.expr.core import Apply, Expr, Scalar, at_least, at_most, bits_as, interpret
from upfold.ir.quantization import Steps, settled, steps_of

_WIDEST = 2**16  # a range far within the floats around `WHOLE` that lie 1 apart


def with_short_roundings(expr: Expr, to_bytes: bool) -> Expr:
    """The same value, or `to_bytes` perhaps an int32 that has it in its last byte."""
    rebuilt: dict[Expr, Steps] = {}

    def shortened(node: Apply, arguments: list[Expr]) -> Expr:
        match node.primitive, arguments:
            case "sub", [stored, Scalar(zero)] if stored in rebuilt and zero == rebuilt[stored].zero:
                return _less(rebuilt[stored], zero)
        result: Expr = replace(node, arguments=tuple(arguments))
        if (steps := steps_of(result)) and node.type == "float32" and steps.high - steps.low < _WIDEST:
            rebuilt[result := _less(steps, 0)] = steps
        return result

    short = interpret(expr, lambda operand: operand, lambda scalar: scalar, shortened)
    if not (to_bytes and (last := rebuilt.get(short))):
        return short
    # Ties go to even numbers, so an odd zero point must wait until after the rounding.
    return _bits(last, 0) + _bits_of(last.zero) if last.zero % 2 else _bits(last, last.zero)


def _less(steps: Steps, amount: float) -> Expr:
    return bits_as(_bits(steps, 0), "float32") - (WHOLE - steps.zero + amount)


def _bits(steps: Steps, even: float) -> Expr:
    """Those of `WHOLE + even`, plus the result less its zero point."""
    bits = bits_as(settled(steps.unrounded) + (WHOLE + even), "int32")
    low, high = (_bits_of(bound - steps.zero + even) for bound in (steps.low, steps.high))
    return at_most(at_least(bits, low), high)


def _bits_of(number: float) -> Expr:
    """Made of a float, because an integer would be part of the kernel's code."""
    return bits_as(Scalar(WHOLE + number), "int32")
