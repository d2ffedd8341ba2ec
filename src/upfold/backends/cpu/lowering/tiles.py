"""Chooses the register tile for a matrix product."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from upfold.backends.cpu import target as rates
from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.target import Target
from upfold.support.integers import ceil_div

# Each row takes a general register for its address.
_MOST_ROWS = 8
_MOST_VECTORS = 6  # a wider tile leaves registers for too few rows
# From this many rows on, their number makes no difference to the tile.
MANY_ROWS = 256
# Rounding errors grow with the length of a sum, and folding makes it several shorter ones.
_LONGEST_SUM = 100_000
_BFLOAT16_LATENCY = 6  # on Zen 4 and 5


def tile_cycles(tile: DotTile, depth: int, target: Target) -> float:
    """For one tile, from the first load to the last store."""
    sums, steps = tile.sum_count, depth // tile.fold
    turns, rest = divmod(steps, tile.steps_per_load)
    looping = turns * _turn_cycles(tile, tile.steps_per_load) + rest * _turn_cycles(tile, 1)
    folding = 1.5 * sums * (1 - 1 / tile.fold) + (tile.rows if tile.fold > 1 else 0)
    return looping + folding + tile.rows * (0.5 + 0.7 * target.vectors(tile.columns)) + 8


def _turn_cycles(tile: DotTile, steps: int) -> float:
    """For one turn of the inner loop, which loads each row once."""
    arithmetic, isa, weights = tile.arithmetic, tile.isa, steps * tile.vectors
    chain = steps * (2 if arithmetic.widens(isa) else 1)
    # Offsets, and shuffles that stack rows, share the multipliers' ports.
    others = tile.rows * (bool(arithmetic.input_offset(isa)) + (tile.stack > 1) * steps / 2)
    cycles = max(
        (chain * tile.sum_count + others) / rates.FMAS_PER_CYCLE,
        (tile.rows + weights + 1) / rates.LOADS_PER_CYCLE,
        chain * (_BFLOAT16_LATENCY if arithmetic is Arithmetic.BFLOAT16 else rates.FMA_LATENCY),
    )
    if arithmetic.is_unfused(isa):
        cycles *= 1.2
    # Even when loads are not the limit, each takes a little from the multiplications.
    return cycles + (0.06 * tile.rows + 0.08 * weights + 0.3)


@lru_cache(maxsize=1024)
def best_tile(
    run: int, runs: int, columns: int, rows: int, arithmetic: Arithmetic, target: Target
) -> DotTile:
    """For `rows` x `columns` results that each sum `runs` runs of `run` contiguous words."""

    def price(tile: DotTile) -> tuple[bool, float]:
        too_long = not arithmetic.integer and run * runs > _LONGEST_SUM * tile.fold
        cycles = tile_cycles(tile, run * runs, target)
        if rows == 1 and run * runs * FLOAT > rates.L1_BYTES:
            # It waits for memory, and every panel reads the row again.
            cycles = max(cycles, run * runs * (tile.step_bytes / tile.fold + FLOAT) / target.far.l3)
        return too_long, _tile_count(tile, rows, columns) * cycles

    return min(_tiles(run, columns, rows, arithmetic, target.isa), key=price)


def _tiles(run: int, columns: int, rows: int, arithmetic: Arithmetic, isa: Isa) -> Iterator[DotTile]:
    """Of each width, the tallest that fit the registers."""
    manners = [(1 << bit, 1) for bit in range(isa.lanes.bit_length())]
    if arithmetic.widens(isa):
        # A fold between these would take a shuffle for every product.
        manners = [manners[0], manners[-1]]
    if arithmetic.has_blocks(isa):
        manners.append((2, 2))
    for fold, stack in (manner for manner in manners if run % manner[0] == 0):
        for vectors in range(1, _MOST_VECTORS * stack + 1):
            width = min(vectors * isa.lanes // fold, columns)
            if ceil_div(width * fold, isa.lanes) < vectors:
                break
            yield from _tallest(min(rows, MANY_ROWS), width, fold, stack, arithmetic, isa)


@lru_cache(maxsize=4096)  # a network's layers try the same widths again and again
def _tallest(rows: int, width: int, fold: int, stack: int, arithmetic: Arithmetic, isa: Isa) -> list[DotTile]:
    heights = reversed(range(stack, min(_MOST_ROWS, rows + stack - 1) + 1, stack))
    tiles = (DotTile(h, width, fold, isa, arithmetic, stack) for h in heights if h >= min(rows, 4))
    fitting = (tile for tile in tiles if tile.registers <= arithmetic.free_registers(isa))
    return [*islice(fitting, 1 + (rows < MANY_ROWS))][::-1]


def _tile_count(tile: DotTile, rows: int, columns: int) -> float:
    panels = ceil_div(columns, tile.columns)
    if rows >= MANY_ROWS:
        return panels * rows / tile.rows
    # With few rows, threads share the panels out, and an odd one leaves a thread idle for a while.
    return (panels + 0.3 * (panels % 2 if panels > 1 else 0)) * ceil_div(rows, tile.rows)
