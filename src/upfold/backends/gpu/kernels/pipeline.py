"""The main loop of a matrix product: while one step is multiplied, later ones are on their way."""

from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, as_value, number, vector
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import WARPGROUP, Microkernel, Tiling, Warpgroups
from upfold.backends.gpu.kernels.staging import BulkWeightLoader, InputLoader, Landing, WeightLoader


class Pipeline:
    """Steps take turns in the stages of `memory`. Bulk copies of the first steps' weights start at once."""

    def __init__(
        self,
        matrix: Matrix,
        tiling: Tiling,
        memory: Memory,
        steps: Term,
        weights: WeightLoader | BulkWeightLoader,
        is_alone: bool,
    ) -> None:
        self._k, self._matrix, self._tiling = memory.k, matrix, tiling
        self._memory, self._steps, self._weights = memory, as_value(steps), weights
        self._copies = memory.k.target.dialect.has_tensor_cores
        # Alone on a compute unit, warp groups start a step before the last has ended. That costs a barrier.
        self._overlaps = is_alone and tiling.stages > 2 and tiling.threads(matrix) > WARPGROUP
        self._ahead = tiling.stages - 1
        if isinstance(weights, BulkWeightLoader):
            for step in range(self._ahead):
                weights.start(self._stage(step), step, self._steps > step)

    def multiply(self, inputs: InputLoader, microkernel: Microkernel) -> None:
        k, weights, ahead = self._k, self._weights, self._ahead
        totals = [k.variable(zero) for zero in microkernel.sums] if self._matrix.sums_in_pieces else []
        piece_steps = max(self._matrix.piece_units // self._tiling.units, 1)
        k.await_inputs()
        with k.loop(0, ahead) as step:
            _land(self._start(inputs, step, isinstance(weights, WeightLoader)))
        with k.loop(0, self._steps) as step:
            self._arrive(ahead - 1)
            if isinstance(weights, BulkWeightLoader):
                weights.wait(step)
            if isinstance(microkernel, Warpgroups):
                microkernel.start_step(self._memory, self._first_word(step))
                if self._overlaps:
                    k.run("await_product_groups", 1)
                    k.barrier()
                _land(self._start(inputs, step + ahead))
                if not self._overlaps:
                    k.run("await_product_groups", 0)
            else:
                landings = self._start(inputs, step + ahead)
                microkernel.add_step(self._stage(step))
                _land(landings)
            if totals:
                with k.when(as_value(step % piece_steps).equals(piece_steps - 1)):
                    for total, part in zip(totals, microkernel.sums, strict=True):
                        k.set(total, total + part)
                        k.set(part, vector("float", [number(0)] * (4 if part.type == "float4" else 1)))
        for total, part in zip(totals, microkernel.sums, strict=False):
            k.set(part, total + part)

    def _first_word(self, step: Term) -> Term:
        return step % self._tiling.stages * self._tiling.stage_words(self._matrix)

    def _stage(self, step: Term) -> Memory:
        return self._memory.at(self._first_word(step))

    def _start(self, inputs: InputLoader, step: Term, with_weights: bool = True) -> list[Landing]:
        stage, wanted = self._stage(step), self._k.let(self._steps > step)
        landings = inputs.start(stage, wanted)
        if with_weights:
            landings += self._weights.start(stage, step, wanted)
        if self._copies:
            self._k.run("end_copy_group")
        return landings

    def _arrive(self, pending: int) -> None:
        if self._copies:
            self._k.run("await_copy_groups", pending)
        if self._tiling.warpgroups:
            self._k.run("publish_local_memory")
        self._k.barrier()


def _land(landings: list[Landing]) -> None:
    for land in landings:
        land()
