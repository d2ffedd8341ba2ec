"""What runs where in a mixed program, and how much of the arithmetic and of the time that is."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from statistics import median
from typing import Any

import numpy as np

from upfold.backends.report import StepReport
from upfold.importers.onnx.gain import CONVOLUTIONS, multiply_adds
from upfold.importers.onnx.partition import Part
from upfold.importers.onnx.source_node import SourceNode
from upfold.mixed.host import HostPart
from upfold.mixed.program import MixedProgram, Region
from upfold.ops.base import Shape

HOST = "ONNX Runtime"
# And where the second factor is.
_PRODUCTS = {**CONVOLUTIONS, "MatMul": 1, "Gemm": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
_MOST_KINDS = 6


def explain_parts(
    program: MixedProgram, inputs: Mapping[str, Any]
) -> list[tuple[bool, list[StepReport], int]]:
    """For each part: whether it is upfold's, its steps and its multiply-adds."""
    steps, cut = _steps(program), program.cut
    products = [node for node in cut.nodes if node.op_type in _PRODUCTS]
    names = [name for node in products for name in (*_factors(node), node.output)]
    names += [name for _, step in steps for name in (*step.inputs, *step.outputs)]
    probe = HostPart(program.file, replace(cut, outputs=names), program.types, program.settings.host)
    shapes = {name: _shape(value) for name, value in zip(probe.outputs, probe.run(inputs), strict=True)}
    return [
        (
            part.is_upfolds,
            step.program.explain([shapes[name] for name in step.inputs])
            if isinstance(step, Region)
            else [_host_report(part, shapes[step.outputs[-1]])],
            sum(_multiply_adds(node, shapes) for node in part.own if node.op_type in _PRODUCTS),
        )
        for part, step in steps
    ]


def profile_parts(
    program: MixedProgram, inputs: Mapping[str, Any], repeats: int
) -> Iterator[tuple[StepReport, float]]:
    for part, step, values in run_stepwise(program, inputs):
        if isinstance(step, Region):
            yield from step.program.profile(step.arrays(values), repeats)
            continue
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            step.run(values)
            times.append(time.perf_counter() - start)
        yield _host_report(part, _shape(values[step.outputs[-1]])), median(times)


def run_stepwise(
    program: MixedProgram, inputs: Mapping[str, Any]
) -> Iterator[tuple[Part, Region | HostPart, Mapping[str, Any]]]:
    """Each part after it has run, with all tensors so far."""
    values = dict(inputs)
    for part, step in _steps(program):
        values.update(zip(step.outputs, step.run(values), strict=True))
        yield part, step, values


def _steps(program: MixedProgram) -> list[tuple[Part, Region | HostPart]]:
    return program.steps or [(Part(program.cut, program.cut.nodes), program.whole_part)]


def _host_report(part: Part, shape: Shape) -> StepReport:
    kinds = Counter(node.op_type for node in part.own)
    listed = [kind if count == 1 else f"{kind} ({count})" for kind, count in kinds.most_common(_MOST_KINDS)]
    more = [f"{len(kinds) - _MOST_KINDS} other operators"] if len(kinds) > _MOST_KINDS else []
    ends = dict.fromkeys(node.label for node in (*part.own[:1], *part.own[-1:]))
    return StepReport(
        (" to ".join(ends),) if ends else (), (", ".join(listed + more) or "constants",), shape, HOST
    )


def _shape(value: Any) -> Shape:
    return value.shape if isinstance(value, np.ndarray) else ()


def _factors(node: SourceNode) -> tuple[str, str]:
    return node.inputs[0], node.inputs[_PRODUCTS[node.op_type]]


def _multiply_adds(node: SourceNode, shapes: Mapping[str, Shape]) -> int:
    (first, second), output = (shapes[name] for name in _factors(node)), shapes[node.output]
    if node.op_type in CONVOLUTIONS:
        return multiply_adds(node, first, second, output)
    return prod(output) * first[0 if node.integer("transA", 0) else -1]
