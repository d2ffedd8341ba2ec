"""Elementwise expressions as vector code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.primitives import operate
from upfold.backends.cpu.kernels.shuffles import joined
from upfold.backends.cpu.kernels.storage import converted, literal, reinterpreted
from upfold.backends.cpu.kernels.stored_steps import with_short_roundings
from upfold.backends.cpu.llvm.emitter import FLOAT, Count
from upfold.backends.cpu.llvm.values import Float, Int, Number, Pointer
from upfold.ir.expr.core import Apply, Expr, Operand, Scalar, nodes
from upfold.ir.expr.division import has_exact_reciprocal, split_reciprocal
from upfold.support.types import ComputeType

# With "repeated", one element stands for a whole vector. A "channel" operand is the same at every pixel.
OperandKind = Literal["full", "repeated", "channel"]

# The instructions of a step, where they are not one.
_OPERATIONS = {
    "operand": 0,
    "scalar": 0,
    "literal": 0,
    "settled": 0,
    "bits": 0,
    "sin": 16,
    "cos": 18,
    "remainder": 20,
}
_DIVISIONS = ("quotient", "remainder")
_SHORT = 8  # operations; with more, their own time hides that of the loop


class Step(NamedTuple):
    """An operation on earlier steps. "operand" and "scalar" take an index instead, and "literal" its bits."""

    name: str
    at: tuple[int, ...]
    type: ComputeType = "float32"


@dataclass(frozen=True)
class Formula:
    """An expression without its float32 numbers, so that layers which differ only in those share a kernel.

    `kinds` says how each operand varies.
    """

    steps: tuple[Step, ...] = (Step("operand", (0,)),)
    kinds: tuple[OperandKind, ...] = ("full",)

    @property
    def operations(self) -> int:
        return sum(_OPERATIONS.get(step.name, 1) for step in self.steps)

    @property
    def is_short_and_integral(self) -> bool:
        return self.operations <= _SHORT and all(
            step.type[0] != "f" and step.name not in _DIVISIONS for step in self.steps
        )

    @property
    def per_pixel(self) -> list[int]:
        """The operands, beside the first, for which a convolution must list addresses."""
        return [index for index, kind in enumerate(self.kinds) if index and kind != "channel"]

    def load_operand(self, index: int, view: View, row: Pointer, element: Int, lanes: Count) -> Number:
        if self.kinds[index] == "repeated":
            return view.load_value(row, 1).lane(0).splat(view.k.lanes)
        return view.load_value(row + element * view.item, lanes)

    def load_scalars(self, k: Builder, scalars: Pointer) -> list[Float]:
        return [k.broadcast(scalars + at[0] * FLOAT) for name, at, _ in self.steps if name == "scalar"]

    def store(
        self,
        view: View,
        address: Pointer,
        lanes: Count,
        operands: Mapping[int, Number],
        scalars: Sequence[Float],
    ) -> None:
        self.store_results(view, address, lanes, [self.evaluate(view.k, operands, scalars)])

    def store_results(self, view: View, address: Pointer, lanes: Count, results: Sequence[Number]) -> None:
        """Stores vectors that `evaluate` made, end to end. Several must be whole, and a power of two."""
        view.store_value(address, joined(results), lanes)

    def evaluate(self, k: Builder, operands: Mapping[int, Number], scalars: Sequence[Float]) -> Number:
        values: list[Number] = []
        for name, at, kind in self.steps:
            match name:
                case "operand":
                    values.append(converted(operands[at[0]], kind))
                case "scalar":
                    values.append(scalars[at[0]])
                case "literal":
                    values.append(
                        reinterpreted(literal(k, at[0], "uint64" if kind == "float64" else kind), kind)
                    )
                case "convert":
                    values.append(converted(values[at[0]], kind))
                case "bits":
                    values.append(reinterpreted(values[at[0]], kind))
                case _:
                    values.append(operate(k, name, *(values[i] for i in at)))
        return values[-1]


def compile_formula(
    expr: Expr, kinds: tuple[OperandKind, ...], to_bytes: bool = False, after_sums: bool = False
) -> tuple[Formula, list[float]]:
    """The formula, and the numbers that its scalars stand for.

    `after_sums`, a division by a constant is two products, because the divider would hold the next sums up.
    They give the same quotient, but for a term that is flushed below 2^-126, as those of the sums are.
    """
    ordered = nodes(with_short_roundings(expr, to_bytes))
    uses = Counter(a for node in ordered if isinstance(node, Apply) for a in node.arguments)
    # Fusing is decided here, not by LLVM, so that every kernel rounds an expression in the same way.
    products = {
        node: product
        for node in ordered
        if isinstance(node, Apply) and node.primitive in ("add", "sub") and node.type == "float32"
        for product in node.arguments
        if isinstance(product, Apply) and product.primitive == "mul" and uses[product] == 1
    }
    fused = set(products.values())
    steps: list[Step] = []
    scalars: list[float] = []
    places: dict[Expr, int] = {}

    def scalar(value: float) -> int:
        steps.append(Step("scalar", (len(scalars),)))
        scalars.append(value)
        return len(steps) - 1

    for node in ordered:
        if node in fused:
            continue
        match node:
            case Operand(index):
                steps.append(Step("operand", (index,), node.type))
            case Scalar(value) if node.type != "float32":
                bits = np.float64(value).view(np.uint64) if node.is_float else value
                steps.append(Step("literal", (int(bits),), node.type))
            case Apply(name, arguments) if node.type != "float32":
                steps.append(Step(name, tuple(places[a] for a in arguments), node.type))
            case Scalar(value):
                scalar(value)
            case Apply("div", (x, Scalar(value))) if has_exact_reciprocal(value):
                steps.append(Step("mul", (places[x], scalar(1 / value))))
            case Apply("div", (x, Scalar(value) as y)) if after_sums and (parts := split_reciprocal(value)):
                steps.append(Step("div_by_parts", (places[x], places[y], *map(scalar, parts))))
            case Apply(name, (left, right)) if node in products:
                product = products[node]
                other = right if product is left else left
                kind = (
                    "add_product" if name == "add" else "product_less" if product is left else "less_product"
                )
                steps.append(Step(kind, tuple(places[a] for a in (other, *product.arguments))))
            case Apply("where_less", (x, Scalar() as bound, then, otherwise)) if (
                then is bound and otherwise is x
            ):
                steps.append(Step("at_least", (places[x], places[bound])))
            case Apply("where_less", (Scalar() as bound, x, then, otherwise)) if (
                then is bound and otherwise is x
            ):
                steps.append(Step("at_most", (places[x], places[bound])))
            case Apply(name, arguments):
                steps.append(Step(name, tuple(places[a] for a in arguments)))
        places[node] = len(steps) - 1
    return Formula(tuple(steps), kinds), scalars
