"""One library's start, timed in a fresh process. It imports little, so that the library pays its own way."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.fresh import peak_resident_bytes
from benchmarks.timing import median_seconds, seconds_for


@dataclass(frozen=True)
class SizeTiming:
    first: float
    steady: float
    new_cache_files: int


@dataclass(frozen=True)
class Start:
    importing: float
    to_first_result: float
    cache_files: int
    peak_at_first_size: int | None
    peak_after_all_sizes: int | None
    sizes: list[SizeTiming]


def probe(library: str, model: Path, input_files: list[Path], cache: Path, threads: int) -> Start:
    """Starts on the first input, and goes on to the others."""
    os.environ["UPFOLD_CACHE_DIR"] = str(cache)

    def count_cache_files() -> int:
        return sum(path.is_file() for path in cache.rglob("*"))

    inputs = dict(np.load(input_files[0]))
    importing = seconds_for(partial(import_module, library))
    started = time.perf_counter()
    run = _load(library, model, threads)
    run(inputs)
    to_first_result = time.perf_counter() - started
    for _ in range(3):  # ONNX Runtime lays out its arena anew on the second run.
        run(inputs)
    cache_files, peak_at_first_size = count_cache_files(), peak_resident_bytes()

    sizes = []
    for file in input_files[1:]:
        call, files_before = partial(run, dict(np.load(file))), count_cache_files()
        first = seconds_for(call)
        sizes.append(SizeTiming(first, median_seconds(call, 0.1), count_cache_files() - files_before))
    return Start(importing, to_first_result, cache_files, peak_at_first_size, peak_resident_bytes(), sizes)


def _load(library: str, model: Path, threads: int) -> Callable[[dict[str, Any]], object]:
    if library == "upfold":
        import upfold

        upfold.set_num_threads(threads)
        return upfold.load(model).run
    from benchmarks.onnxruntime_session import open_session

    return partial(open_session(str(model), threads).run, None)
