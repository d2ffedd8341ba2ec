"""Moving lanes between vectors."""

from collections.abc import Callable, Sequence

from upfold.backends.cpu.llvm.emitter import V
from upfold.backends.cpu.llvm.values import Float


def gather(vectors: Sequence[Float], indices: Sequence[int]) -> Float:
    """The given elements of `vectors` laid end to end. Any further lanes repeat the last one."""
    lanes = vectors[0].lanes
    places = [divmod(indices[min(lane, len(indices) - 1)], lanes) for lane in range(lanes)]
    first, *others = dict.fromkeys(source for source, _ in places)
    result = vectors[first]
    chosen: list[int | None] = [lane if source == first else None for source, lane in places]
    if not others:
        return result if chosen[: len(indices)] == list(range(len(indices))) else result.shuffle(chosen)
    for other in others:
        chosen = [
            lanes + lane if source == other else old
            for (source, lane), old in zip(places, chosen, strict=True)
        ]
        result = result.shuffle(chosen, vectors[other])
        chosen = [None if old is None else lane for lane, old in enumerate(chosen)]
    return result


def transpose_flat(vectors: Sequence[Float], rows: int, columns: int) -> list[Float]:
    """A matrix of any shape, laid out row after row, as column after column."""
    order, lanes = (
        [row * columns + column for column in range(columns) for row in range(rows)],
        vectors[0].lanes,
    )
    return [gather(vectors, order[i : i + lanes]) for i in range(0, len(order), lanes)]


def add_neighbours(vectors: Sequence[Float], add: Callable[[Float, Float], Float]) -> list[Float]:
    """The sums of each two neighbouring elements, in half as many vectors."""
    lanes = vectors[0].lanes
    sums = []
    for start in range(0, len(vectors), 2):
        a, b = vectors[start], vectors[min(start + 1, len(vectors) - 1)]
        sums.append(add(*(a.shuffle([*range(odd, 2 * lanes, 2)], b) for odd in (0, 1))))
    return sums


def joined(vectors: Sequence[V]) -> V:
    """A power of two of vectors as one long one."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.shuffle([*range(2 * first.lanes)], second)


def pair_up(a: Float, b: Float, half: int) -> Float:
    """That half of `a`, then that of `b`."""
    # As 64-bit elements, this takes one instruction.
    first, second = (vector.bits().split("i64") for vector in (a, b))
    picks = range(half * first.lanes // 2, (half + 1) * first.lanes // 2)
    return first.shuffle([*picks, *(first.lanes + i for i in picks)], second).split("i32").as_float()


def across_lanes(vector: V, combine: Callable[[V, V], V]) -> V:
    """All lanes combined, in every lane."""
    for bit in range(vector.lanes.bit_length() - 1):
        vector = combine(vector, vector.shuffle([lane ^ 1 << bit for lane in range(vector.lanes)]))
    return vector


def transpose(rows: Sequence[Float]) -> list[Float]:
    """The columns of a square of vectors. Each round swaps one bit of the row with that bit of the lane."""
    lanes, result = len(rows), list(rows)
    bit = 1
    while bit < lanes:
        for low in (row for row in range(lanes) if not row & bit):
            a, b = result[low], result[low + bit]
            result[low] = a.shuffle([lanes + i - bit if i & bit else i for i in range(lanes)], b)
            result[low + bit] = a.shuffle([lanes + i if i & bit else i + bit for i in range(lanes)], b)
        bit *= 2
    return result
