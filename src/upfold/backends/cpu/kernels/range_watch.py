"""Finds the tiles in which a transform may lose small sums among the rounding errors of large inputs."""

from typing import NamedTuple

from upfold.backends.cpu.codegen.builder import FLOAT, Builder, Carry
from upfold.backends.cpu.codegen.records import Address, Number, Record, Single
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.kernel import vectors_between
from upfold.backends.cpu.kernels.lattice import Tile
from upfold.backends.cpu.kernels.shuffles import add_neighbours
from upfold.backends.cpu.kernels.winograd_space import Workspace

# Added to a tile's energy, it covers all squares that underflow.
_LEAST_ENERGY = 2.0**-100
# A transform may overflow where the error is larger than this.
_MOST_ERROR = 1e26


class Watched(NamedTuple):
    """Inputs of a tile, by row and column."""

    probes: tuple[tuple[int, int], ...]  # each output reads one of these
    heavy: tuple[tuple[int, int], ...]  # their rounding errors are magnified most


class Bounds(Record):
    """What the weights say of errors and sums. See `lowering/error_bounds.py`."""

    # For each chunk and vector of channels: those on heavy squares, on the others, and on the probes.
    factors = Address()
    scale = Single()  # from the root of a tile's energy to its error
    pixels = Address()  # a `TilePixel` for each of a tile's, from the largest error to the smallest
    pixel_count = Number()
    phases = Address()  # see `Phase`
    phase_count = Number()


class RangeWatch:
    """Sees a tile's inputs as they are loaded, and lists the tile as a suspect unless they prove it good.

    Their weighted squares give the tile's *error*: the size that the layer on absolute values must have at a
    pixel for it to be accurate. The probes give the least size that it has at any.
    """

    def __init__(self, k: Builder, space: Workspace, watched: Watched) -> None:
        self._k, self._space, self._bounds = k, space, Bounds(k, space.record.bounds)
        self._probes, self._heavy = watched
        self._squares: tuple[list[Float], list[Float]] = ([], [])  # of the heavy inputs, and of the others
        # The next factors, the energy, and each probe's sum. Loops over the tile's inputs must carry it.
        self.state: Carry = [self._bounds.factors, *[k.constant(0)] * (1 + len(self._probes))]

    def see(self, y: int, x: int, value: Float) -> None:
        k, state, light = self._k, self.state, (y, x) not in self._heavy
        totals = self._squares[light]
        # The light ones are many, and take turns at two totals so that a product need not wait for the last.
        totals.append(totals.pop(0).plus_product(value, value) if len(totals) > light else value * value)
        if (y, x) in self._probes:
            at = 2 + self._probes.index((y, x))
            state[at] = state[at].plus_product(value.apply("fabs"), k.load(state[0] + 2 * k.lanes * FLOAT))

    def unfinished(self) -> list[Float]:
        """What must be computed before the inputs seen so far can leave their registers."""
        return [*self._squares[0], *self._squares[1], *self.state[2:]]

    def next_channels(self) -> None:
        k, state = self._k, self.state
        for row, totals in enumerate(self._squares):
            for total in totals:
                state[1] = state[1].plus_product(total, k.load(state[0] + row * k.lanes * FLOAT))
            totals.clear()
        state[0] += 3 * k.lanes * FLOAT

    def judge(self, tile: Tile, points: Pointer, width: int) -> None:
        """`points` are the tile's transformed inputs."""
        k, space = self._k, self._space
        energy, *sums = _totals(self.state[1:])
        error = (energy + k.constant(_LEAST_ENERGY).lane(0)).apply("sqrt") * self._bounds.scale
        least = sums[0]
        for other in sums[1:]:
            least = k.select(least < other, least, other)
        bounded = error < k.constant(_MOST_ERROR).lane(0)
        with k.when(~(bounded & (error < least))):
            suspect = [k.integer(1, "i1")]
            with k.when(bounded & (energy < k.constant(_LEAST_ENERGY).lane(0)), suspect):
                suspect[0] = self._any_nonzero(points, width)
            with k.when(suspect[0]):
                entry = space.suspect(space.header.suspect_count)
                space.header.suspect_count += 1
                for axis, index in tile.corner().items():
                    entry.corner[axis] = index
                entry.error = k.select(bounded, error, k.constant(float("inf")).lane(0))
                entry.least, entry.failed = least, 0

    def _any_nonzero(self, points: Pointer, width: int) -> Int:
        k, space = self._k, self._space
        bits, step = [k.constant(0).bits()], space.input_point
        with (
            vectors_between(k, k.integer(0), space.record.depth, width, bits) as channel,
            k.repeat(0, space.record.points * step, step, bits) as point,
        ):
            bits[0] |= k.load(points + channel * FLOAT + point, width).bits()
        return ((bits[0] & 0x7FFFFFFF) > 0).any()


def _totals(vectors: list[Float]) -> list[Float]:
    """The sum of each vector's lanes."""
    count, lanes = len(vectors), vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        vectors = add_neighbours(vectors, Float.__add__)
    return [vectors[index // lanes].lane(index % lanes) for index in range(count)]
