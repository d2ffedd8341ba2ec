"""Runs a tiling from arrays to arrays, which may lie in files."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from math import prod
from typing import Any

import numpy as np

from upfold.errors import Error
from upfold.pieces.progress import TileProgress
from upfold.pieces.tiling import Tiling

Progress = bool | Callable[[int, int], None]


def run_tiles(tiling: Tiling, inputs: Sequence[Any], out: Any, progress: Progress) -> list[Any]:
    """Inputs and `out` need only a shape, a type and slicing. `out` may be a function that makes them."""
    infos = tiling.network.imported.outputs
    if out is None or callable(out):
        make = np.empty if out is None else out
        out = [make(shape, info.dtype) for shape, info in zip(tiling.output_shapes, infos, strict=True)]
    outputs = list(out) if isinstance(out, list | tuple) else [out]
    _check_outputs(tiling, inputs, outputs)
    with closing(TileProgress()) as display:
        for done, index in enumerate(tiling.indices(), 1):
            pieces = [x[region] for x, region in zip(inputs, tiling.input_regions(index), strict=True)]
            results = tiling.run(index, pieces)
            for output, region, result in zip(outputs, tiling.output_regions(index), results, strict=True):
                output[region] = result
            if progress:
                (progress if callable(progress) else display)(done, prod(tiling.counts))
    return outputs


def _check_outputs(tiling: Tiling, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    infos = tiling.network.imported.outputs
    if len(outputs) != len(infos):
        raise Error(f"out must have an array for each of {[info.name for info in infos]}, got {len(outputs)}")
    for number, (output, shape, info) in enumerate(zip(outputs, tiling.output_shapes, infos, strict=True)):
        if not all(hasattr(output, name) for name in ("shape", "dtype", "__setitem__")):
            raise Error(f"out must be an array, got a {type(output).__name__}")
        if tuple(output.shape) != shape or getattr(output.dtype, "type", None) is not info.dtype.type:
            raise Error(
                f"out must be {info.dtype} of shape {shape}, got {output.dtype} of shape {output.shape}"
            )
        if isinstance(output, np.ndarray) and not output.flags.writeable:
            raise Error("out must be writeable, got a read-only array")
        if any(_overlap(output, other) for other in (*inputs, *outputs[:number])):
            raise Error("out overlaps an input or another output, which later tiles still need")


def _overlap(first: Any, second: Any) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return bool(first is second or first == second) if type(first) is type(second) else False
    (one, start, stop), (other, other_start, other_stop) = _place_in_file(first), _place_in_file(second)
    if one is not None and other is not None and one is not other:
        with suppress(OSError):
            if os.path.samefile(str(one.filename), str(other.filename)):
                return start < other_stop and other_start < stop
    return bool(np.shares_memory(first, second))


def _place_in_file(array: np.ndarray[Any, Any]) -> tuple[np.memmap[Any, Any] | None, int, int]:
    """The mapping that `array` is a view of, and the range of its bytes in the file."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not isinstance(owner, np.memmap) or owner.filename is None:
        return None, 0, 0
    start, stop = np.lib.array_utils.byte_bounds(array)
    shift = owner.offset - np.lib.array_utils.byte_bounds(owner)[0]
    return owner, start + shift, stop + shift
