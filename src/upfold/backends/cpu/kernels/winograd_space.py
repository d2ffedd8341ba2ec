"""What the kernels of a Winograd convolution share: their record, and the layout of their workspace."""

from upfold.backends.axes import C
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Number, Numbers, Record, Single
from upfold.backends.cpu.kernels.correlation import Correlation
from upfold.backends.cpu.kernels.kernel import Arguments
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer
from upfold.support.integers import ceil_div


class WinogradRecord(Correlation):
    weights = Address()  # for each point, its panels
    panel_bytes = Number()
    point_bytes = Number()
    bias = Address()  # indexed by output channel
    zeros = Address()
    zero_point = Number()
    channels = Number()  # of the input, for this group
    depth = Number()  # in words, over all chunks
    block = Number()  # how many of those words are summed by themselves
    points = Number()
    table_bytes = Number()  # room for the indirection tables and the dump
    bounds = Address()  # a `Bounds`, if the sums are rounded


class Suspect(Record):
    """A tile in which rounding may have spoiled some pixels."""

    corner = Numbers(4)  # the batch index, and the first pixel's position on the grid
    # See `RangeWatch`.
    error = Single()
    least = Single()
    failed = Number()  # whether `Repair` has found a pixel that it could not clear


class _Header(Record):
    tile_count = Number()
    suspect_count = Number()


class Workspace:
    """A header, the tables, a row of points for each tile's inputs, then one for each tile's products.

    The line after each row of inputs holds an entry of the list of suspects.
    """

    def __init__(self, k: Builder, arguments: Arguments) -> None:
        self.record = record = WinogradRecord(k, arguments.record)
        self.header = _Header(k, arguments.workspace)
        self.tables = arguments.workspace + CACHE_LINE
        self.inputs = self.tables + record.table_bytes
        self.first = (arguments.output.lo[C] - record.out_channel).at_least(0)
        self.stop = (arguments.output.hi[C] - record.out_channel).at_most(record.columns)
        self.input_point = _odd_lines(record.depth * FLOAT)
        self.product_point = _odd_lines((self.stop - self.first) * FLOAT)
        self.input_row = _odd_lines(record.points * self.input_point + CACHE_LINE)
        self.product_row = _odd_lines(record.points * self.product_point)

    def products(self) -> Pointer:
        """Where column 0 of the first tile's first point would be."""
        return self.inputs + (self.header.tile_count * self.input_row - self.first * FLOAT)

    def suspect(self, index: Int) -> Suspect:
        return Suspect(self.record.k, self.inputs + ((index + 1) * self.input_row - CACHE_LINE))


def _odd_lines(size: Int) -> Int:
    """An odd number of lines, so that rows of this size fall into different sets of the cache."""
    return (size + CACHE_LINE - 1) & -CACHE_LINE | CACHE_LINE


def workspace_bytes(table_bytes: int, tile_count: int, points: int, depth: int, columns: int) -> int:
    inputs, products = (points * (ceil_div(floats * FLOAT, CACHE_LINE) | 1) for floats in (depth, columns))
    return CACHE_LINE + table_bytes + tile_count * ((inputs + 1 | 1) + (products | 1)) * CACHE_LINE
