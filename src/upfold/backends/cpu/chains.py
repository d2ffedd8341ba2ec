"""Nests stages into their readers wherever that is cheaper than a trip through memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from upfold.backends.axes import NHWC, C
from upfold.backends.cpu.boxes import Cut, best_cut
from upfold.backends.cpu.stage import Input, Stage, Tensor, all_of, along, reach_along
from upfold.backends.cpu.target import Target
from upfold.backends.placement import Layouts
from upfold.ir.ops.view import Slice, View
from upfold.ir.values import Value

# Longer chains gain little, and take long to plan.
_MOST_STAGES = 10
# In a near tie, nesting wins: it needs no tensor, and suffers less when other programs load the memory.
_DOUBT = 1.04


@dataclass(frozen=True)
class Step:
    """A stage, with those nested in it, that all threads run together."""

    stage: Stage
    output: Value
    cut: Cut


def tensors_read(stage: Stage) -> Iterator[Value]:
    for nested in stage.in_running_order():
        yield from (source for source, *_ in nested.inputs if isinstance(source, Value))


def form_steps(
    stages: Sequence[Stage],
    layouts: Layouts,
    tensors: Mapping[Value, Tensor],
    target: Target,
    threads: int,
) -> list[Step]:
    inside = layouts.inside
    readers = Counter([*layouts.outputs, *(value for stage in stages for value in tensors_read(stage))])
    parts: dict[Value, list[Value]] = {}
    for value, place in inside.items():
        parts.setdefault(place.parent, []).append(value)
    steps: dict[Value, Step] = {}

    def producer(value: Value) -> tuple[Stage, list[Step]] | None:
        """The stage that computes all of `value`, and the steps that it would replace."""
        if readers[value] > 1 or value in inside:
            return None
        if value not in parts:
            return (steps[value].stage, [steps[value]]) if value in steps else None
        if any(
            not _is_channel_range(inside[p].view) or p not in steps or readers[p] or p in parts
            for p in parts[value]
        ):
            return None
        replaced = [steps[part] for part in parts[value]]
        return (_joined(value, replaced, tensors), replaced) if tensors[value].order == NHWC else None

    for stage in stages:
        assert stage.output is not None
        value = stage.output
        step = Step(stage, value, best_cut(stage, tensors[value].extent, tensors, target, threads))
        for source, replaced in filter(None, map(producer, tensors_read(stage))):
            nested = _nest(step.stage, source)
            if not len(step.stage.in_running_order()) < len(nested.in_running_order()) <= _MOST_STAGES:
                continue
            cut = best_cut(nested, tensors[value].extent, tensors, target, threads)
            apart = step.cut.cycles + sum(other.cut.cycles for other in replaced)
            # A converted copy of a user's array would make a lone layer's memory grow with the picture.
            if stage.converts or source.converts or cut.cycles < apart * _DOUBT:
                step = Step(nested, value, cut)
                for other in replaced:
                    del steps[other.output]
        steps[value] = step
    return list(steps.values())


def _is_channel_range(view: View) -> bool:
    return isinstance(view, Slice) and view.axis == 1


def _joined(value: Value, parts: Sequence[Step], tensors: Mapping[Value, Tensor]) -> Stage:
    """A concatenation of channels whose parts write straight into it."""
    inputs, start = [], 0
    for part in parts:
        channels = tensors[part.output].extent[C]
        inputs.append(Input(part.stage, reach_along(C, all_of(channels)), in_place=start))
        start += channels
    return Stage("join", tuple(inputs), list, lambda box: 0, unit=along(C, start), output=value, edges=value)


def _nest(stage: Stage, producer: Stage) -> Stage:
    def nested(given: Input) -> Input:
        if isinstance(given.source, Stage):
            return given._replace(source=_nest(given.source, producer))
        if isinstance(given.source, Value) and given.source == producer.output and given.reach:
            return given._replace(source=producer)
        return given

    return replace(stage, inputs=tuple(map(nested, stage.inputs)))
