"""Chooses how inputs of known shapes are padded and cut into tiles."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

from upfold.ir.values import Value
from upfold.pieces.axis import SplitAxis
from upfold.pieces.blending import Blending, blended_axis, fixed_followers
from upfold.pieces.network import Network
from upfold.pieces.padding import Followers, cropped_shapes, followers, taken_lengths
from upfold.pieces.picture import Picture
from upfold.pieces.sweeps.job import Sweeps
from upfold.pieces.sweeps.rewrites import with_free_axes
from upfold.pieces.sweeps.store import has_room
from upfold.pieces.tile_job import TileJob
from upfold.pieces.tiling import Tile, Tiling
from upfold.runtime.arguments import check_shape, integer, per_axis
from upfold.support.errors import Error
from upfold.support.recent import Recent
from upfold.support.types import Shape

_LARGEST_TILES = (65536, 1024, 96)  # by the number of spatial axes; far wider than usual halos
_SMALLEST_TILE = 64  # below it, halos are most of the work
# In a tile's largest tensor. A run holds about three such, which is then under a gigabyte.
_MOST_ELEMENTS = 1 << 26
# A deep network's halos may be most of its work. Sweeps save that, but store tensors of the whole picture.
# A byte on its way through a file costs up to about 250 multiply-adds, and is to save twice as many.
_FAIR_HALOS, _TERMS_FOR_A_BYTE = 0.15, 500


class TilePlan(NamedTuple):
    """The job takes inputs of the `padded` shapes, and its results are cropped to `output_shapes`."""

    job: TileJob
    padded: tuple[Shape, ...]
    output_shapes: list[Shape]


def plan_tiles(
    network: Network, shapes: tuple[Shape, ...], tile: Tile, overlap: Tile, lazy: bool, programs: Recent[Any]
) -> TilePlan:
    """A `lazy` job's tiles can be computed in any order. Jobs keep what they prepare in `programs`."""
    picture, places = Picture(network.imported.graph, shapes), _spatial_axes(network)
    wanted = _sizes("tile", 1 if tile is None else tile, places, least=1)
    check_shapes(network, shapes)
    free = [place for place in places if not picture.fixed_length(place)]
    whole = {place: picture.length(place) for place in places}
    tiles = _default_tiles(picture, places) if tile is None else whole | wanted
    tiles = {
        place: size
        for place, size in tiles.items()
        if size < picture.length(place) or picture.fixed_length(place) not in (None, picture.length(place))
    }
    lengths = taken_lengths(picture, free)
    padded = picture.resized(lengths)
    along = {place: followers(padded, place) for place in free if lengths[place] > picture.length(place)}
    job: TileJob
    if overlap is not None or not (tiles or lazy):
        overlaps = _sizes("overlap", overlap or 0, places, least=0)
        job, padded = _blended(network, padded, tiles, overlaps, along, programs)
    else:
        with naming_overlap():
            job, padded = _exact(network, padded, tiles, along, lazy, programs)
    if lazy and not isinstance(job, Tiling):
        raise Error(
            "Dask computes tiles in any order, so they cannot be blended, or pass through statistics of the "
            "whole picture or windows. Pass an array that can be sliced, such as a memory map or Zarr's"
        )
    added = {place: padded.length(place) - picture.length(place) for place in along}
    return TilePlan(job, padded.shapes, cropped_shapes(job.output_shapes, added, along))


def check_shapes(network: Network, shapes: tuple[Shape, ...]) -> None:
    """Along the spatial axes, they may differ from what the model fixes."""
    places, rank = _spatial_axes(network), max(x.rank for x in network.imported.graph.inputs)
    for info, shape in zip(network.imported.inputs, shapes, strict=True):
        check_shape(info, shape, [p for p in places if len(info.shape) == rank and info.shape[p] != 1])


def _exact(
    network: Network,
    picture: Picture,
    tiles: Mapping[int, int],
    along: dict[int, Followers],
    lazy: bool,
    programs: Recent[Any],
) -> tuple[TileJob, Picture]:
    """With the picture that it takes. An axis that this pads is added to `along`."""
    padded, axes = picture, None
    if all(network.can_split(_along(picture, place)) for place in tiles):
        for place in filter(picture.fixed_length, tiles):
            padded = _in_step(padded, place)
        axes = _split_axes(padded, tiles)
    if axes is None:
        return _swept(network, picture, tiles, along, programs)
    for place, axis in zip(tiles, axes, strict=True):
        along[place] = [
            (axis.places[y], axis.rates[y]) if y in axis.places else None for y in picture.graph.outputs
        ]
    tiling, whole = Tiling(network, padded, axes, tiles.values(), programs), padded.work(tiles)
    input_bytes = 4 * prod(padded.shapes[0])
    if not lazy and tiling.work() - whole > max(_TERMS_FOR_A_BYTE * input_bytes, _FAIR_HALOS * whole):
        with suppress(Error):  # sweeps take less than tiles do, such as a resize to a fixed size
            job, swept = _swept(network, padded, tiles, {}, programs)
            if (
                isinstance(job, Sweeps)
                and swept.shapes == padded.shapes
                and has_room(size := job.stored_bytes())
            ):
                saved = tiling.work() - whole * job.redundancy()
                return job if saved > _TERMS_FOR_A_BYTE * size else tiling, padded
    return tiling, padded


def _swept(
    network: Network,
    picture: Picture,
    tiles: Mapping[int, int],
    along: dict[int, Followers],
    programs: Recent[Any],
) -> tuple[TileJob, Picture]:
    split = {place: size for place, size in tiles.items() if size < picture.length(place)}
    if fixed := list(filter(picture.fixed_length, tiles)):
        picture = Picture(with_free_axes(picture, list(tiles)), picture.shapes)
        picture = picture.resized(taken_lengths(picture, fixed))
        along |= {place: followers(picture, place) for place in fixed}
    return Sweeps(network, picture, split, programs) if split else Blending(
        network, picture, [], programs
    ), picture


def _along(picture: Picture, place: int) -> dict[Value, int]:
    return dict.fromkeys(picture.inputs(place), place)


def _split_axes(picture: Picture, places: Iterable[int]) -> list[SplitAxis] | None:
    """None unless each tile can be computed from its halo alone, in one go."""
    try:
        return [SplitAxis(picture.graph, _along(picture, p), picture.shapes, tiled=True) for p in places]
    except Error:
        return None


def _in_step(picture: Picture, place: int) -> Picture:
    """Along a fixed axis. A length that the layers disagree on is padded to one like the file's."""
    length, own = picture.length(place), picture.fixed_length(place) or 0
    if _split_axes(picture, [place]) or not (axes := _split_axes(picture.resized({place: own}), [place])):
        return picture
    return picture.resized({place: length + (own - length) % axes[0].period})


def _blended(
    network: Network,
    picture: Picture,
    tiles: Mapping[int, int],
    overlaps: Mapping[int, int],
    along: dict[int, Followers],
    programs: Recent[Any],
) -> tuple[TileJob, Picture]:
    """As `_exact`. Where the file fixes a size, that is the tile's."""
    axes = []
    for place, tile in tiles.items():
        if own := picture.fixed_length(place):
            along[place] = fixed_followers(picture, place)
            step = max((follower[1].denominator for follower in along[place] if follower), default=1)
            length = max(picture.length(place), own)
            picture = picture.resized({place: length + (own - length) % step})
        axes.append(
            blended_axis(network, picture, place, own or tile, overlaps.get(place, 0), along.get(place))
        )
    return Blending(network, picture, axes, programs), picture


@contextmanager
def naming_overlap() -> Iterator[None]:
    try:
        yield
    except Error as refusal:
        raise type(refusal)(
            f"{refusal}. With overlap=, tiles are blended instead, which changes the result"
        ) from None


def _spatial_axes(network: Network) -> Sequence[int]:
    ranks = [x.rank for x in network.imported.graph.inputs]
    if not any(ranks):
        raise Error("the model has no input with spatial axes to cut into tiles")
    return network.spatial_axes(ranks.index(max(ranks))) or [0]


def _sizes(name: str, value: Tile, places: Sequence[int], least: int) -> dict[int, int]:
    given = zip(places, per_axis(name, value, len(places)), strict=True)
    sizes = {place: integer(name, size) for place, size in given if size is not None}
    if min(sizes.values(), default=least) < least:
        raise Error(f"{name} must be at least {least}, got {min(sizes.values())}")
    return sizes


def _default_tiles(picture: Picture, places: Sequence[int]) -> dict[int, int]:
    """The largest whose tensors are small enough, or else all of the picture if its own are."""
    tiles = {place: picture.length(place) for place in places}
    side = _LARGEST_TILES[min(len(places), len(_LARGEST_TILES)) - 1]
    while picture.resized(tiles).largest_tensor(places) > _MOST_ELEMENTS and side >= _SMALLEST_TILE:
        tiles, side = {place: min(size, side) for place, size in tiles.items()}, side * 7 // 8
    return tiles
