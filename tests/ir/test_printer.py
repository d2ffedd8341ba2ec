"""Expressions as text."""

from upfold.ir.expr import functions
from upfold.ir.expr.core import Operand, substitute, where_less
from upfold.ir.printer import format_expr

X, Y = Operand(0), Operand(1)


def test_long_functions_are_printed_by_name():
    expr = functions.gelu(functions.exp(X - Y)) * functions.relu(Y)
    assert format_expr(expr) == format_expr(substitute(expr, [X, Y])) == "(gelu(exp(($0 - $1))) * relu($1))"


def test_what_only_looks_like_one_is_spelled_out():
    assert "relu" not in format_expr(functions.clamp(X, 1, None))
    assert format_expr(where_less(X, 0, 0, Y)) == "where_less($0, 0, 0, $1)"
