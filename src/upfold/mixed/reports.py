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
from upfold.importers.onnx.file import element_code
from upfold.importers.onnx.gain import CONVOLUTIONS, multiply_adds
from upfold.importers.onnx.partition import Part
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.onnx.submodel import infer_types, tensor_type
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
    values, parts = dict(inputs), []
    for part, step in _steps(program):
        products = [node for node in part.own if node.op_type in _PRODUCTS]
        if isinstance(step, Region):
            reports = step.program.explain([array.shape for array in step.arrays(values)])
            shapes = _inferred_shapes(program, part, values)
            values.update(zip(step.outputs, step.run(values), strict=True))
        else:
            names = [name for node in products for name in (*_factors(node), node.output)]
            cut = replace(part.cut, outputs=[*step.outputs, *names])
            probe = HostPart(program.file, cut, step.types, program.settings.host) if names else step
            results = dict(zip(probe.outputs, probe.run(values), strict=True))
            shapes = {name: _shape(value) for name, value in results.items()}
            reports = [_host_report(part, shapes[step.outputs[-1]])]
            values.update({name: results[name] for name in step.outputs})
        parts.append((part.is_upfolds, reports, sum(_multiply_adds(node, shapes) for node in products)))
    return parts


def _inferred_shapes(program: MixedProgram, part: Part, values: Mapping[str, Any]) -> dict[str, Shape]:
    """Those that ONNX can tell of a region's tensors, without running it."""
    given = {
        name: tensor_type(element_code(values[name].dtype), values[name].shape) for name in part.cut.inputs
    }
    types = infer_types(program.file, part.cut, given)
    return {
        **{
            name: tuple(axis.dim_value for axis in kind.tensor_type.shape.dim) for name, kind in types.items()
        },
        **{tensor.name: tuple(tensor.dims) for tensor in part.cut.initializers},
    }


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
    first, second, output = (shapes.get(name, ()) for name in (*_factors(node), node.output))
    if node.op_type in CONVOLUTIONS:
        return multiply_adds(node, first, second, output) if first and output else 0
    return prod(output) * first[0 if node.integer("transA", 0) else -1]
