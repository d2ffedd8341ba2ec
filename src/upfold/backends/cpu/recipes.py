"""Writes a step down as the tables that the executor walks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from upfold.backends.cpu.chains import Step
from upfold.backends.cpu.codegen.jit import Generator
from upfold.backends.cpu.codegen.records import Packed
from upfold.backends.cpu.execution.tables import NONE, CallRecipe, StepRecipe, ViewRecipe
from upfold.backends.cpu.kernels.kernel import TypedKernel
from upfold.backends.cpu.kernels.storage import item_bytes
from upfold.backends.cpu.stage import SAME_BOX, Input, SizedTable, Stage, Tensor, dtype_of
from upfold.support.types import Array

TensorNumber = Callable[[str | SizedTable | Array], int]
TypedCall = tuple[TypedKernel, Packed | None]


def view_count(stage: Stage) -> int:
    return 1 + sum(len(nested.inputs) for nested in stage.in_running_order())


def typed_calls(stage: Stage, tensors: Mapping[str, Tensor]) -> list[TypedCall]:
    output, inputs = (
        dtype_of(stage, tensors),
        tuple(dtype_of(given.source, tensors) for given in stage.inputs),
    )
    return [(TypedKernel(kernel, output, inputs), record) for kernel, record in stage.calls()]


def write_recipe(
    step: Step,
    number: TensorNumber,
    tensors: Mapping[str, Tensor],
    calls: Mapping[Stage, Sequence[TypedCall]],
    functions: Mapping[Generator, int],
) -> Packed:
    inputs = [(Input(step.output), NONE)]
    call_words: list[Any] = []
    for stage, output, first_input in _number_views(step.stage, 0, inputs):
        scalars = np.array(stage.scalars, np.float32)
        for kernel, record in calls[stage]:
            call_words += CallRecipe.words(
                function=functions[kernel],
                record=record or 0,
                scalars=scalars,
                output=output,
                first_input=first_input,
            )
    views = [_view(given, parent, number, tensors) for given, parent in inputs]
    return StepRecipe.pack(
        views=Packed([word for view in views for word in view]),
        view_count=len(views),
        calls=Packed(call_words),
        call_count=len(call_words) // len(CallRecipe.fields),
        unit=step.cut.unit,
        shift=step.cut.shift,
    )


def _number_views(
    stage: Stage, output: int, inputs: list[tuple[Input, int]]
) -> Iterator[tuple[Stage, int, int]]:
    """Each stage in running order, with its output's view and its first input's.

    It lists every view in `inputs`, with its parent.
    """
    first_input = len(inputs)
    inputs += [(given, output) for given in stage.inputs]
    for index, (source, *_) in enumerate(stage.inputs, first_input):
        if isinstance(source, Stage):
            yield from _number_views(source, index, inputs)
    yield stage, output, first_input


def _view(given: Input, parent: int, number: TensorNumber, tensors: Mapping[str, Tensor]) -> list[Any]:
    source, reach = given.source, given.reach or SAME_BOX
    if isinstance(source, Stage):
        tensor = number(source.edges) if source.edges else NONE
        how = {"tensor": tensor, "parent": parent, "order": source.order, "multiple": source.multiple}
    else:
        how = {"tensor": number(source), "parent": NONE, "order": [0] * 5, "multiple": [1] * 5}
    return ViewRecipe.words(
        **how,
        item=item_bytes(dtype_of(source, tensors)),
        in_place=NONE if given.in_place is None else given.in_place,
        **{
            name: [getattr(r, name) for r in reach]
            for name in ("divisor", "step", "before", "after", "shift")
        },
        table=[number(r.table) if r.table else NONE for r in reach],
    )
