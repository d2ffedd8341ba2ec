"""Start-up in fresh processes: upfold, with an empty cache and a warm one, against ONNX Runtime."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.fresh import in_fresh_process
from benchmarks.models import first_input_shape, model_problem
from benchmarks.startup_probe import SizeTiming, Start, probe
from benchmarks.tables import cell, mebibytes, milliseconds, print_table, shape_text

# Heights and widths that a text detector meets: multiples of 32.
_PAGES = (
    (640, 640), (736, 960), (960, 736), (480, 672), (800, 608),
    (1024, 768), (352, 1184), (896, 896), (544, 416), (1120, 800),
)  # fmt: skip
_PEER, _EMPTY, _WARM = "ONNX Runtime", "upfold, empty cache", "upfold, warm cache"


def report_startup(model: str, shapes: list[tuple[int, ...]], threads: int, repeats: int) -> None:
    """Starts at the first shape. Given no others, it goes on to usual page sizes if the model takes any."""
    first = model_problem(model, shapes[0] if shapes else None)
    if first.tflite:
        raise ValueError("startup compares with ONNX Runtime, so it needs an ONNX model")
    shape = first_input_shape(first)
    later = shapes[1:]
    if not later and len(shape) == 4 and (shapes or not Path(model).exists()):
        later = [(*shape[:2], *page) for page in _PAGES if page != shape[2:]]
    starts: dict[str, list[Start]] = {_PEER: [], _EMPTY: [], _WARM: []}
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.npz") for index in range(1 + len(later))]
        for file, each in zip(files, [shape, *later], strict=True):
            np.savez(file, **model_problem(model, each).inputs)
        for repeat in range(repeats):
            cache = Path(folder, f"cache-{repeat}")
            for name, found in starts.items():
                library = "onnxruntime" if name == _PEER else "upfold"
                inputs = files[:1] if name == _WARM else files
                found.append(in_fresh_process(probe, library, first.path, inputs, cache, threads))
    print(f"{model} at {shape_text(shape)}, {threads} thread(s). The least of {repeats} processes.")
    _print_starts(starts)
    _print_sizes(later, starts[_EMPTY], starts[_PEER])


def _print_starts(starts: dict[str, list[Start]]) -> None:
    def least(name: str, field: str) -> float | None:
        return min((value for it in starts[name] if (value := getattr(it, field)) is not None), default=None)

    def to_result(name: str) -> float:
        return min(it.to_first_result for it in starts[name])

    rows = [
        [
            name,
            milliseconds(least(name, "importing")),
            milliseconds(to_result(name)),
            cell(to_result(name) / to_result(_PEER)),
            mebibytes(least(name, "peak_at_first_size")),
            mebibytes(least(name, "peak_after_all_sizes") if found[0].sizes else None),
        ]
        for name, found in starts.items()
    ]
    headings = ["Start", "Import ms", "Load to first result ms", "Times the peer's"]
    print_table([*headings, "Peak MiB, first size", "Peak MiB, all sizes"], rows)
    print(f"The first size left {starts[_EMPTY][0].cache_files} file(s) in upfold's cache.")


def _print_sizes(shapes: list[tuple[int, ...]], ours: list[Start], peers: list[Start]) -> None:
    def cells(timings: list[SizeTiming]) -> list[str]:
        first, steady = min(it.first for it in timings), min(it.steady for it in timings)
        return [milliseconds(first), milliseconds(steady), cell(first / steady - 1, "+.0%")]

    rows = [
        [
            shape_text(shape),
            *cells([it.sizes[index] for it in ours]),
            str(max(it.sizes[index].new_cache_files for it in ours)),
            *cells([it.sizes[index] for it in peers]),
        ]
        for index, shape in enumerate(shapes)
    ]
    headings = ["New size", "upfold first ms", "Steady ms", "Extra", "New cache files"]
    print_table([*headings, "ONNX Runtime first ms", "Steady ms", "Extra"], rows)
