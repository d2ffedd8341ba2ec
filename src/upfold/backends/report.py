"""What a back end tells about the steps that it would run."""

from dataclasses import dataclass

from upfold.ops.base import Shape


@dataclass(frozen=True)
class StepReport:
    labels: tuple[str, ...]  # the file's nodes that the step computes
    methods: tuple[str, ...]  # one description for each of its stages
    shape: Shape  # of its output, channels first
    where: str
