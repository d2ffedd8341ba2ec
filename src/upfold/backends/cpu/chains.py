"""Nests stages into their readers wherever that is cheaper than a trip through memory."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from upfold.backends.cpu.boxes import Cut, Tensor, best_cut
from upfold.backends.cpu.stage import Input, Stage
from upfold.backends.cpu.target import Target

# Longer chains gain little, and take long to plan.
_MOST_STAGES = 8
# In a near tie, nesting wins: it needs no tensor, and suffers less when other programs load the memory.
_DOUBT = 1.03


@dataclass(frozen=True)
class Step:
    """A stage, with those nested in it, that all threads run together."""

    stage: Stage
    output: str
    cut: Cut


def tensors_read(stage: Stage) -> Iterator[str]:
    for nested in stage.in_running_order():
        yield from (source for source, _ in nested.inputs if isinstance(source, str))


def form_steps(
    stages: Sequence[Stage],
    kept: Collection[str],
    tensors: Mapping[str, Tensor],
    target: Target,
    threads: int,
) -> list[Step]:
    """`kept` names the tensors that must exist whole."""
    readers = Counter(name for stage in stages for name in tensors_read(stage))
    steps: dict[str, Step] = {}
    for stage in stages:
        name = stage.output
        assert name is not None
        step = Step(stage, name, best_cut(stage, tensors[name].extent, tensors, target, threads))
        for source in tensors_read(stage):
            if source not in steps or source in kept or readers[source] > 1:
                continue
            nested = _nest(step.stage, steps[source].stage)
            if len(step.stage.in_running_order()) < len(nested.in_running_order()) <= _MOST_STAGES:
                cut = best_cut(nested, tensors[name].extent, tensors, target, threads)
                # A converted copy of a user's array would make a lone layer's memory grow with the picture.
                converts = stage.converts or steps[source].stage.converts
                if converts or cut.cycles < (step.cut.cycles + steps[source].cut.cycles) * _DOUBT:
                    step = Step(nested, name, cut)
                    del steps[source]
        steps[name] = step
    return list(steps.values())


def _nest(stage: Stage, producer: Stage) -> Stage:
    def nested(given: Input) -> Input:
        if isinstance(given.source, Stage):
            return Input(_nest(given.source, producer), given.reach)
        if isinstance(given.source, str) and given.source == producer.output and given.reach:
            return Input(producer, given.reach)
        return given

    return replace(stage, inputs=tuple(map(nested, stage.inputs)))
