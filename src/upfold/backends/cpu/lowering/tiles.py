"""Chooses the register tile for a matrix product."""

from functools import lru_cache

from upfold.backends.cpu import target as rates
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.target import Target

# Each row takes a general register for its address.
_MOST_ROWS = 8
_MOST_VECTORS = 6
# From this many rows on, their number makes no difference to the tile.
MANY_ROWS = 256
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
    step += 0.06 * tile.rows + 0.08 * tile.vectors + 0.3
    folding = 1.5 * sums * (1 - 1 / tile.fold) + (tile.rows if tile.fold > 1 else 0)
    return steps * step + folding + tile.rows * (0.5 + 0.7 * target.vectors(tile.columns)) + 8


@lru_cache(maxsize=1024)
def best_tile(
    run: int, runs: int, columns: int, rows: int, arithmetic: Arithmetic, target: Target
) -> DotTile:
    """For `rows` x `columns` results that each sum `runs` runs of `run` contiguous words."""
    lanes = target.lanes
    options: list[tuple[bool, float, int, DotTile]] = []
    for fold in (1 << bit for bit in range(lanes.bit_length()) if run % (1 << bit) == 0):
        too_long = not arithmetic.integer and run * runs > _LONGEST_SUM * fold
        for vectors in range(1, _MOST_VECTORS + 1):
            most = min((arithmetic.free_registers(target.isa) - 1) // vectors - 1, _MOST_ROWS, rows)
            width = min(vectors * lanes // fold, columns)
            for height in range(max(most - (rows < MANY_ROWS), min(rows, 4)), most + 1):
                tile = DotTile(height, width, fold, lanes, arithmetic)
                if tile.vectors == vectors:
                    cycles = _tile_count(tile, rows, columns) * tile_cycles(tile, run * runs, target)
                    options.append((too_long, cycles, len(options), tile))
    return min(options)[-1]


def _tile_count(tile: DotTile, rows: int, columns: int) -> float:
    panels = -(-columns // tile.columns)
    if rows >= MANY_ROWS:
        return panels * rows / tile.rows
    # With few rows, threads share the panels out, and an odd one leaves a thread idle for a while.
    return (panels + 0.3 * (panels % 2 if panels > 1 else 0)) * -(-rows // tile.rows)
