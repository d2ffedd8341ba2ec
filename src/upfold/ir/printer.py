"""Graphs as text, one node on each line."""

from collections import Counter
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from itertools import count
from typing import Any

from upfold.ir.expr import functions
from upfold.ir.expr.core import Apply, Expr, Operand, Scalar, nodes
from upfold.ir.graph import Graph, Node
from upfold.ir.values import Value

_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "less": "<",
    "equal": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_MOST_PRINTED_ELEMENTS = 8
_X = Operand(0)
# These are printed by name: their polynomials would fill several lines.
_NAMED = (
    "relu",
    "exp",
    "exp_of_negative",
    "log",
    "sigmoid",
    "silu",
    "tanh",
    "erf",
    "gelu",
    "gelu_tanh",
    "softplus",
    "mish",
)
_PATTERNS: dict[Any, Expr] = {name: getattr(functions, name)(_X) for name in _NAMED}


def graph_lines(graph: Graph, labels: bool = False) -> list[str]:
    """With `labels`, each ends with the file's nodes that it stands for. Names may hold any characters."""
    numbers = count()
    names = {value: value.name or f"%{next(numbers)}" for value in graph.inputs}

    def name(value: Value) -> str:
        if not value.is_known:
            return names[value]
        if value.array.size > _MOST_PRINTED_ELEMENTS:
            return f"constant {_typed(value)}"
        return f"{_typed(value)}{{{', '.join(map(str, value.array.flat))}}}"

    ends = [
        *(f"{names[value]}: {_typed(value)}" for value in graph.inputs),
        *map(str, graph.signature.parameters),
    ]
    lines = [f"graph({', '.join(ends)})"]
    for node in graph.nodes:
        names.update((output, f"%{next(numbers)}") for output in node.outputs)
        results = ", ".join(f"{names[output]}: {_typed(output)}" for output in node.outputs)
        comment = f"  # {', '.join(node.labels)}" if labels and node.labels else ""
        lines.append(f"  {results} = {_call(node, name)}{comment}")
    return [*lines, f"  return {', '.join(map(name, graph.outputs))}"]


def format_expr(root: Expr) -> str:
    """Operands are $0, $1 and so on. A part that is used twice gets a name."""
    parts = nodes(root := _with_names(root))
    uses = Counter(argument for part in parts if isinstance(part, Apply) for argument in part.arguments)
    texts: dict[Expr, str] = {}
    named: list[str] = []
    for part in parts:
        match part:
            case Operand(index):
                texts[part] = f"${index}"
            case Scalar(value):
                texts[part] = f"{value:g}" if part.is_float else str(value)
            case Apply(primitive, arguments):
                sign, inner = _SIGNS.get(primitive), [texts[argument] for argument in arguments]
                name = {"convert": part.type, "bits": f"bits_as_{part.type}"}.get(primitive, primitive)
                texts[part] = f"({f' {sign} '.join(inner)})" if sign else f"{name}({', '.join(inner)})"
                if uses[part] > 1:
                    named.append(f"t{len(named)} = {texts[part]}")
                    texts[part] = f"t{len(named) - 1}"
    return "; ".join([*named, texts[root]])


def _with_names(root: Expr) -> Expr:
    """Each of `_PATTERNS` in it becomes one node, as if it were a primitive."""
    new: dict[Expr, Expr] = {}
    for part in nodes(root):
        new[part] = (
            Apply(part.primitive, tuple(new[a] for a in part.arguments), part.type)
            if isinstance(part, Apply)
            else part
        )
        for name, pattern in _PATTERNS.items():
            found: dict[Expr, Expr] = {}
            if _matches(pattern, part, found):
                new[part] = Apply(name, (new[found[_X]],), part.type)
    return new[root]


def _matches(pattern: Expr, part: Expr, found: dict[Expr, Expr]) -> bool:
    """`found` gets the part that stands for each node of the pattern."""
    if pattern in found:
        return found[pattern] is part
    found[pattern] = part
    match pattern, part:
        case Scalar(wanted), Scalar(value):
            return wanted == value
        case Apply(name, patterns), Apply(primitive, parts) if name == primitive:
            return all(_matches(*pair, found) for pair in zip(patterns, parts, strict=True))
    return pattern is _X


def _typed(value: Value) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"


def _call(node: Node, name: Callable[[Value], str]) -> str:
    text = f"{type(node.op).__name__}({', '.join([*map(name, node.inputs), *_settings(node.op)])})"
    if node.epilogue:
        text += f" then ({', '.join([*map(name, node.epilogue.operands), format_expr(node.epilogue.expr)])})"
    return text


def _settings(thing: Any) -> list[str]:
    """Those that differ from their defaults."""
    values = ((field, getattr(thing, field.name)) for field in fields(thing))
    return [
        f"{f.name}={_setting(value)}" for f, value in values if f.default is MISSING or value != f.default
    ]


def _setting(value: Any) -> str:
    if isinstance(value, Expr):
        return format_expr(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(_setting, value))}]"
    return f"{type(value).__name__}({', '.join(_settings(value))})" if is_dataclass(value) else str(value)
