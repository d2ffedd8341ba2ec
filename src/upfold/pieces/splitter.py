"""A model's streams and tilings, with all that is prepared for them and kept."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from upfold.backends.cpu.execution.buffers import Outputs
from upfold.pieces.network import Network
from upfold.pieces.stream import Stream
from upfold.pieces.stream_plan import StreamPlan
from upfold.pieces.tile_plan import TilePlan, plan_tiles
from upfold.pieces.tiles import Progress, run_tiles
from upfold.pieces.tiling import Tile
from upfold.runtime.arguments import check_count, integer, sequence
from upfold.runtime.arrays import as_array, is_on_device, to_numpy
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.lazy import importing
from upfold.support.recent import Recent
from upfold.support.types import Array, Shape


class Splitter:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._stream_plans: Recent[StreamPlan] = Recent(4)
        self._tile_plans: Recent[TilePlan] = Recent(2)
        self._tile_programs: Recent[Any] = Recent(1)  # each holds packed weights and a tile's tensors
        self._results: Recent[Outputs] = Recent(2)

    def stream(self, axis: int | None, length: int | None, whole: Sequence[str]) -> Stream:
        axis, length = (
            n if n is None else integer(name, n) for name, n in (("axis", axis), ("length", length))
        )
        names = tuple(map(str, (whole,) if (items := sequence(whole)) is None else items))
        plan = self._stream_plans.get_or_make(
            (axis, length, names), lambda: StreamPlan(self._network, axis, length, names)
        )
        return Stream(plan)

    def map_tiles(
        self, inputs: Sequence[Any], tile: Tile, out: Any, progress: Progress, overlap: Tile
    ) -> Any:
        check_count(self._network.imported.inputs, len(inputs))
        inputs = list(map(_sliceable, self._network.imported.inputs, inputs))
        shapes = tuple(tuple(map(int, x.shape)) for x in inputs)
        lazy = any(map(_is_lazy, inputs))
        plan = self._tile_plans.get_or_make(
            (shapes, repr(tile), repr(overlap), lazy),
            lambda: self._plan(shapes, tile, overlap, lazy),
        )
        if lazy:
            if out is not None:
                raise Error("a Dask array gives a lazy result, so out= cannot be used: call its store()")
            with importing("upfold.pieces.lazy_tiles"):
                from upfold.pieces.lazy_tiles import lazy_tiles

            results = lazy_tiles(plan, inputs)
        elif any(map(_is_lazy, out if isinstance(out, list | tuple) else [out])):
            raise Error("out cannot be a Dask array: pass one as the input, and get one back")
        else:
            results = run_tiles(self._network, plan, inputs, self._new if out is None else out, progress)
        return results[0] if len(results) == 1 else tuple(results)

    def _plan(self, shapes: tuple[Shape, ...], tile: Tile, overlap: Tile, lazy: bool) -> TilePlan:
        return plan_tiles(self._network, shapes, tile, overlap, lazy, self._tile_programs)

    def _new(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """As for a whole run, memory is used again once the caller has dropped it."""
        name: Any = dtype.name
        return self._results.get_or_make(name, lambda: Outputs(name)).maker(shape)()


def _is_lazy(value: object) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(value, module.Array)


def _sliceable(info: TensorInfo, value: Any) -> Any:
    """`value` itself if it can be read a tile at a time. Its type is checked without reading it."""
    name = f"input {info.name!r}"
    if isinstance(value, list | tuple):
        return as_array(name, value, info.dtype)
    if is_on_device(value) or not isinstance(getattr(value, "dtype", None), np.dtype):
        value = to_numpy(name, value)
    as_array(name, np.empty(0, value.dtype), info.dtype)
    if not all(size >= 1 for size in value.shape):
        raise Error(f"{name} must have known sizes, and not be empty, got shape {value.shape}")
    return value
