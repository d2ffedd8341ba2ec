"""A plan that notices reads and writes outside its scratch and its arena."""

import numpy as np

from upfold.backends.cpu.codegen.records import aligned_copy
from upfold.backends.cpu.execution.tables import FIRST_INPUT, HEADER, PlanHeader
from upfold.backends.cpu.plan import Plan

NAN_BYTE = 0xFF
MARGIN = 1 << 16


class WatchedPlan(Plan):
    """Runs every task on one thread, in fresh memory that is full of NaN and followed by a canary."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._execute, self.execute = self.execute, self._watch

    def _watch(self, arrays):
        sizes = (self.scratch_bytes // self.linked.executable.threads, self.arena_bytes)
        blocks = [aligned_copy(np.full(size + MARGIN, NAN_BYTE, np.uint8), np.uint8) for size in sizes]
        header = arrays[HEADER].copy()
        header[PlanHeader.fields["threads"].offset // header.itemsize] = 1
        self._execute((header, *blocks, *arrays[FIRST_INPUT:]))
        assert all((block[-MARGIN:] == NAN_BYTE).all() for block in blocks)
