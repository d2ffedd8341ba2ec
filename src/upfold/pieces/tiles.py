"""Runs a tiling from arrays to arrays, which may lie in files."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from upfold.pieces.overlap import overlap, place_in_file
from upfold.pieces.progress import TileProgress
from upfold.pieces.tiling import Index, Tiling
from upfold.support.errors import Error
from upfold.support.native_threads import affordable_threads
from upfold.support.types import Array

Progress = bool | Callable[[int, int], None]


def run_tiles(tiling: Tiling, inputs: Sequence[Any], out: Any, progress: Progress) -> list[Any]:
    """Inputs and `out` need only a shape, a type and slicing. `out` may be a function that makes them."""
    infos = tiling.network.imported.outputs
    if out is None or callable(out):
        make = np.empty if out is None else out
        out = [make(shape, info.dtype) for shape, info in zip(tiling.output_shapes, infos, strict=True)]
    outputs = list(out) if isinstance(out, list | tuple) else [out]
    _check_outputs(tiling, inputs, outputs)

    def read(index: Index) -> list[Array]:
        return tiling.prepared(
            [x[region] for x, region in zip(inputs, tiling.input_regions(index), strict=True)]
        )

    def write(index: Index, results: Sequence[Array]) -> None:
        for output, region, result in zip(outputs, tiling.output_regions(index), results, strict=True):
            output[region] = result

    # Files make their reader wait, if only for page faults, so a thread moves the tiles meanwhile.
    in_memory = all(isinstance(x, np.ndarray) and place_in_file(x)[0] is None for x in (*inputs, *outputs))
    apart = not in_memory and affordable_threads(1)
    indices = list(tiling.indices())
    with closing(TileProgress()) as display, ThreadPoolExecutor(1) if apart else _AtOnce() as mover:
        reading, writing = mover.submit(read, indices[0]), mover.submit(lambda: None)
        for done, index in enumerate(indices, 1):
            pieces = reading.result()
            if done < len(indices):
                reading = mover.submit(read, indices[done])
            results = tiling.run(index, pieces)
            writing.result()
            writing = mover.submit(write, index, results)
            if progress:
                (progress if callable(progress) else display)(done, len(indices))
        writing.result()
    return outputs


class _AtOnce(Executor):
    def submit(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call(*arguments, **keywords))
        return future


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
        if any(overlap(output, other) for other in (*inputs, *outputs[:number])):
            raise Error("out overlaps an input or another output, which later tiles still need")
