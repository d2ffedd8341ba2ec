"""The largest or least values along an axis, and their positions in int64."""

from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import squeeze
from upfold.ir.dims import Size
from upfold.ir.ops.indexing import Gather
from upfold.ir.ops.sort import ArgSort, Ranking
from upfold.ir.values import Value
from upfold.support.types import CODED_TYPES


def comparable(b: Builder, x: Value) -> Value:
    """The same numbers, in a type that kernels can rank."""
    return b.cast(x, "float32") if x.dtype in CODED_TYPES else x


def arg_extreme(
    b: Builder, x: Value, axis: int, largest: bool = True, keep_axis: bool = True, last: bool = False
) -> Value:
    """NumPy's `argmax` or `argmin`, in which a NaN wins. Among equals the first does, or else the `last`."""
    positions = b.add(ArgSort(axis, 1, Ranking(largest, nan_first=True, last_first=last)), comparable(b, x))
    return positions if keep_axis else squeeze(b, positions, [axis])


def top_k(b: Builder, x: Value, axis: int, count: Size, largest: bool = True) -> tuple[Value, Value]:
    """The values and their positions, sorted. Equal values keep their order, and NaN is the largest."""
    positions = b.add(ArgSort(axis, count, Ranking(largest, nan_first=largest)), comparable(b, x))
    return b.add(Gather(axis), x, positions), positions
