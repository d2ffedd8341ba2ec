"""What runs where in a mixed program, and how much of the arithmetic and of the time that is."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from upfold.backends.report import StepReport
from upfold.frontends.onnx.mixed import arithmetic
from upfold.frontends.onnx.mixed.host import HostPart
from upfold.frontends.onnx.mixed.program import Declined, MixedProgram, Region
from upfold.frontends.onnx.partition import Part
from upfold.runtime.explain import describe_steps, printable
from upfold.support.types import Shape

HOST = "ONNX Runtime"
_MOST_KINDS = 6


class Trace(NamedTuple):
    """The way that one call takes."""

    steps: list[tuple[Part, Region | HostPart]]
    values: dict[str, Any]  # the ends of all steps
    refusal: str  # why ONNX Runtime ran the whole, if it did


def trace(program: MixedProgram, inputs: Mapping[str, Any]) -> Trace:
    values = dict(inputs)
    try:
        return Trace(list(program.run_steps(values)), values, "")
    except Declined as refusal:
        whole = program.whole_instead(refusal)
        values = {**inputs, **dict(zip(whole.outputs, whole.run(inputs), strict=True))}
        return Trace([(Part(program.cut, program.cut.nodes), whole)], values, printable(str(refusal)))


def explain_parts(program: MixedProgram, inputs: Mapping[str, Any]) -> str:
    steps, values, refusal = trace(program, inputs)
    works = [
        (arithmetic.in_region if part.is_upfolds else arithmetic.in_host)(program, part.cut, values)
        for part, _ in steps
    ]
    total, lines, number, ours = sum(works) or 1, [], 1, 0
    for (part, step), work in zip(steps, works, strict=True):
        if isinstance(step, Region):
            reports, where, notes = step.program.explain([a.shape for a in step.arrays(values)]), "upfold", []
            ours += work
        else:
            reports, where = [_host_report(part, _shape(values[step.outputs[-1]]))], HOST
            notes = [f"     because {refusal or program.why_handed_over(part.own)}"]
        lines += [f"{where}, {work / total:.1%} of the arithmetic:"]
        lines += [describe_steps(reports, "channels_first", number), *notes]
        number += len(reports)
    return "\n".join([*lines, f"upfold runs {ours / total:.1%} of the arithmetic."])


def profile_parts(
    program: MixedProgram, inputs: Mapping[str, Any], repeats: int
) -> Iterator[tuple[StepReport, float]]:
    steps, values, _ = trace(program, inputs)
    for part, step in steps:
        if isinstance(step, Region):
            yield from step.program.profile(step.arrays(values), repeats)
            continue
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            step.run(values)
            times.append(time.perf_counter() - start)
        yield _host_report(part, _shape(values[step.outputs[-1]])), median(times)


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
