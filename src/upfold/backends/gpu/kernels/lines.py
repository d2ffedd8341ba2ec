"""Work-items for kernels that go along whole lines of a tensor."""

from upfold.backends.gpu.codegen.values import Term
from upfold.backends.gpu.kernels.tensors import Position, Tensor, moved

_MOST_SHARES = 128
_LEAST_SHARE = 8  # elements; fewer are not worth a work-item


def shares_of(source: Tensor, place: int, alone: bool = True) -> int:
    """How many work-items to give each line, as a power of two. It is one only if one can work `alone`."""
    length, inner = source.shape[place], source.order[-1]
    has_neighbours = source.axes[place] != inner and source.shape[source.axes.index(inner)] != 1
    wanted = length // _LEAST_SHARE if isinstance(length, int) else _MOST_SHARES
    # Work-items that have neighbouring lines read neighbouring memory.
    wanted = max(wanted, 2) if not alone else 1 if has_neighbours else wanted
    shares = min(wanted, _MOST_SHARES, source.k.target.most_threads)
    return 1 << max(shares, 1).bit_length() - 1


def own_line(source: Tensor, axis: int, shares: int) -> tuple[Position, Term]:
    """The start of this work-item's line, and which share is its own. Several make a work-group."""
    k, others = source.k, [other for other in source.order if other != axis]
    grid = [source.extent[other] for other in others]
    place, share = k.work_groups(grid, shares) if shares > 1 else (k.work_items(grid), 0)
    return moved([0] * 5, dict(zip(others, place, strict=True))), share
