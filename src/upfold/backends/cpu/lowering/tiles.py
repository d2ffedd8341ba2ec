"""Chooses the register tile for a matrix product."""

from functools import lru_cache

from upfold.backends.cpu import target as rates
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.target import Target

# Each row takes a general register for its address.
_MOST_ROWS = 8
_MOST_VECTORS = 6
# Rounding errors grow with the length of a sum, and folding makes it several shorter ones.
_LONGEST_SUM = 100_000


def tile_cycles(tile: DotTile, depth: int, target: Target) -> float:
    """For one tile, from the first load to the last store."""
    sums, steps = tile.rows * tile.vectors, depth // tile.fold
    step = max(
        sums / rates.FMAS_PER_CYCLE, (tile.rows + tile.vectors + 1) / rates.LOADS_PER_CYCLE, rates.FMA_LATENCY
    )
    if tile.arithmetic.integer and not target.isa.integer_dots:
        step *= 1.2
    # Even when loads are not the limit, each takes a little from the multiplications.
    step += 0.03 * tile.rows + 0.05 * tile.vectors + 0.1
    folding = 1.5 * sums * (1 - 1 / tile.fold) + (tile.rows if tile.fold > 1 else 0)
    return steps * step + folding + tile.rows * (0.5 + 0.7 * target.vectors(tile.columns)) + 8


@lru_cache(maxsize=1024)
def best_tile(
    run: int, runs: int, columns: int, rows: int, arithmetic: Arithmetic, target: Target
) -> DotTile:
    """For `rows` x `columns` results that each sum `runs` runs of `run` contiguous words."""
    lanes = target.lanes
    # One register holds an input, and a product that is not fused takes another.
    spare = 2 if arithmetic.integer and not target.isa.integer_dots else 1
    options: list[tuple[bool, float, int, DotTile]] = []
    for fold in (1 << bit for bit in range(lanes.bit_length())):
        for vectors in range(1, _MOST_VECTORS + 1) if run % fold == 0 else ():
            height = min((target.isa.registers - spare) // vectors - 1, _MOST_ROWS, rows)
            tile = DotTile(height, min(vectors * lanes // fold, columns), fold, lanes, arithmetic)
            if tile.vectors == vectors and height >= min(rows, 4):
                panels = -(-columns // tile.columns)
                too_long = not arithmetic.integer and run * runs > _LONGEST_SUM * fold
                options.append(
                    (too_long, panels * tile_cycles(tile, run * runs, target) / height, len(options), tile)
                )
    return min(options)[-1]
