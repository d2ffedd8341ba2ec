"""A device, as the kernel generators see it."""

from dataclasses import dataclass

from upfold.backends.gpu.dialects import Dialect


@dataclass(frozen=True)
class Target:
    name: str
    dialect: Dialect
    compute_units: int
    most_threads: int  # in a work-group
    local_bytes: int
    exact_division: bool
    many_registers: bool  # whether a work-item may keep over a hundred values
    has_float64: bool = True
