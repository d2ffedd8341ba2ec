"""The commands that work on any model."""

import json
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from upfold.api.loading import imported_graphs, load
from upfold.api.model import Model
from upfold.backends.cache_folder import cache_folder
from upfold.backends.cpu import clear_objects, get_num_threads, set_num_threads
from upfold.cli.files import new_array_file, next_input, read_inputs, replacing, split_name, write_arrays
from upfold.cli.timing import median_seconds
from upfold.ir.passes import optimize
from upfold.ir.printer import graph_lines
from upfold.pieces.tiling import Tile
from upfold.runtime import devices as hardware
from upfold.runtime.arguments import in_order
from upfold.runtime.explain import describe_methods, describe_shape, printable
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import Array, Precision, Shape

_SIZES = r"[0-9]{1,9}([x,][0-9]{1,9})*"

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="[NAME=]SHAPE", help="Such as 1x3x640x640, for each input that has free sizes."
    ),
]
SignatureName = Annotated[
    str | None, typer.Option("--signature", metavar="NAME", help="Which signature of a TFLite file to take.")
]
Threads = Annotated[int | None, typer.Option(help="How many threads to use. [default: one for each core]")]
Device = Annotated[str, typer.Option(help="cpu, opencl or opencl:N, as `upfold devices` lists them.")]
LeastPrecision = Annotated[Precision, typer.Option(help="The least accuracy that products may have.")]


def run(
    model_file: ModelFile,
    sources: Annotated[
        list[str], typer.Argument(metavar="[NAME=]FILE", help="The inputs: .npy, .npz or pictures.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("outputs.npz"),
    threads: Threads = None,
    device: Device = "cpu",
    precision: LeastPrecision = "float32",
    signature: SignatureName = None,
    tile: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Work in tiles, such as 1024 or 32x256x256, with the same result."),
    ] = None,
) -> None:
    """Run a model on arrays or pictures, and save its outputs."""
    use_threads(threads)
    if output.suffix.lower() not in (".npz", ".npy"):
        raise Error(f"the output must be an .npz file, or an .npy file for a lone array, got {output}")
    model = load(model_file, signature=signature, precision=precision, device=device)
    if output.suffix.lower() == ".npy" and len(model.outputs) > 1:
        raise Error(f"the model has {len(model.outputs)} outputs, so the output must be an .npz file")
    files = [(name, Path(file)) for name, file in (split_name(source, model.inputs) for source in sources)]
    if tile is not None:
        # Its scratch files are large, and only an exception removes them.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with replacing(output, [model_file, *(path for _, path in files)]) as scratch:
        if tile is None:
            results = model.run(read_inputs(files, model.inputs, model.layout))
            write_arrays(scratch, results)
            shapes = [array.shape for array in results.values()]
        else:
            shapes = _run_in_tiles(model, files, _tile_size(tile), scratch)
    for info, shape in zip(model.outputs, shapes, strict=True):
        print(printable(f"{info.name} {shape} -> {output}"))


def explain(
    model_file: ModelFile,
    shapes: Shapes = None,
    device: Device = "cpu",
    precision: LeastPrecision = "float32",
    signature: SignatureName = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Print the graph before and after the passes, for all sizes.")
    ] = False,
) -> None:
    """Show a model's steps: their nodes and methods, and where they run."""
    if graph:
        _print_graphs(model_file, signature, device)
        return
    model = load(model_file, signature=signature, precision=precision, device=device)
    steps = model.explain(_input_shapes(shapes or [], model.inputs))
    for role, tensors in (("input", model.inputs), ("output", model.outputs)):
        for info in tensors:
            print(role, printable(info.name), describe_shape(info.shape), _describe_type(info))
    print(steps)


def bench(
    model_file: ModelFile,
    shapes: Shapes = None,
    repeats: Annotated[int, typer.Option(help="How many runs to time.")] = 20,
    threads: Threads = None,
    device: Device = "cpu",
    precision: LeastPrecision = "float32",
    signature: SignatureName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with times in seconds.")] = False,
) -> None:
    """Time a model and each of its steps, on random inputs."""
    use_threads(threads)
    model = load(model_file, signature=signature, precision=precision, device=device)
    sizes = _input_shapes(shapes or [], model.inputs)
    inputs = {info.name: _random_input(info, sizes[info.name]) for info in model.inputs}
    steps = [
        (replace(step, shape=step.shape_in(model.layout)), seconds)
        for step, seconds in model.profile(inputs, repeats)
    ]
    [whole] = median_seconds([lambda: model.run(inputs)], repeats)
    if as_json:
        rows = [{**asdict(step), "seconds": seconds} for step, seconds in steps]
        print(json.dumps({"shapes": sizes, "threads": get_num_threads(), "seconds": whole, "steps": rows}))
        return
    total = sum(seconds for _, seconds in steps) or 1
    where = f"threads: {get_num_threads()}" if device == "cpu" else f"on {device}, with copying"
    print("step        ms  share")
    for number, (step, seconds) in enumerate(steps, 1):
        what = printable(f"{describe_methods(step)} -> {step.shape}  {', '.join(step.labels[:1])}")
        print(f"{number:4} {seconds * 1e3:9.3f} {seconds / total:6.1%}  {what}")
    print(f"whole run: {whole * 1e3:.3f} ms (median of {repeats}, {where})")


def tune(
    model_file: ModelFile,
    shapes: Shapes = None,
    device: Device = "opencl",
    signature: SignatureName = None,
    tries: Annotated[int, typer.Option(help="How many tilings to time for each convolution.")] = 12,
) -> None:
    """Find the fastest tilings for a model's convolutions on an OpenCL device, and store them."""
    model = load(model_file, signature=signature, device=device)
    sizes = _input_shapes(shapes or [], model.inputs)
    tuned = model.tune({info.name: _random_input(info, sizes[info.name]) for info in model.inputs}, tries)
    before, after = (f"{seconds * 1e3:.3f} ms" for seconds in (tuned.default_seconds, tuned.best_seconds))
    if tuned.file is None:
        print("The model has no convolution to tune.")
        return
    print(f"Convolutions: {before} by default, {after} tuned.")
    print(printable(f"Stored in {tuned.file}"))


def devices() -> None:
    """List the devices that upfold can run on."""
    for device in hardware.devices():
        print(f"{device.name}: {device.description}")


def clear_cache() -> None:
    """Delete the compiled kernels. What `upfold tune` stored is kept."""
    print(printable(f"Deleted {clear_objects()} kernels from {cache_folder()}"))


def use_threads(threads: int | None) -> None:
    if threads is not None:
        set_num_threads(threads)


def _print_graphs(model_file: Path, signature: str | None, device: str) -> None:
    graphs = imported_graphs(model_file, device, signature)
    if not graphs:
        print("ONNX Runtime runs the whole model.")
    for title, graph in graphs.items():
        for stage, version in (("as imported", graph), ("after the passes", optimize(graph))):
            print(f"{title} {stage}:", *map(printable, graph_lines(version, labels=True)), "", sep="\n")


def _tile_size(text: str) -> Tile:
    if not re.fullmatch(_SIZES, text):
        raise Error(f"--tile takes a size such as 1024, or one for each axis such as 512x1024, got {text!r}")
    sizes = tuple(map(int, re.split("[x,]", text)))
    return sizes[0] if len(sizes) == 1 else sizes


def _run_in_tiles(
    model: Model, files: Sequence[tuple[str | None, Path]], tile: Tile, path: Path
) -> list[Shape]:
    """Writes `path`, and other files beside it on the way. Returns the outputs' shapes."""
    given = read_inputs(files, model.inputs, model.layout, path.parent)
    inputs, packed = in_order(model.inputs, given), path.suffix.lower() == ".npz"
    results: list[Array] = []

    def new_output(shape: Shape, dtype: np.dtype[Any]) -> Array:
        results.append(
            new_array_file(path.with_name(f"{len(results)}.npy") if packed else path, shape, dtype)
        )
        return results[-1]

    model.map_tiles(*inputs, tile=tile, out=new_output)
    if packed:
        write_arrays(path, {info.name: array for info, array in zip(model.outputs, results, strict=True)})
    return [array.shape for array in results]


def _describe_type(info: TensorInfo) -> str:
    if info.quantization is None:
        return str(info.dtype)
    return f"{info.dtype}, scale {info.quantization.scale}, zero point {info.quantization.zero_point}"


def _random_input(info: TensorInfo, shape: Shape) -> Array:
    random = np.random.default_rng(0)
    try:
        values = random.standard_normal(shape) if info.dtype.kind == "f" else random.integers(0, 256, shape)
    except (ValueError, MemoryError):
        raise Error(f"input {info.name!r} of shape {shape} does not fit in memory") from None
    return values.astype(info.dtype)


def _input_shapes(arguments: Sequence[str], inputs: Sequence[TensorInfo]) -> dict[str, Shape]:
    """The shapes given with --shape, and the file's own for the other inputs."""
    shapes: dict[str, Shape] = {}
    for argument in arguments:
        name, text = split_name(argument, inputs)
        if not re.fullmatch(_SIZES, text):
            named = f" or {inputs[0].name}=1x3x640x640" if inputs else ""
            raise Error(f"--shape takes sizes such as 1x3x640x640{named}, got {text!r}")
        shapes[next_input(name, inputs, shapes).name] = tuple(map(int, re.split("[x,]", text)))
    for info in inputs:
        fixed = info.stored_shape or tuple(size for size in info.shape if isinstance(size, int))
        if info.name not in shapes and len(fixed) != len(info.shape):
            raise Error(
                f"input {info.name!r} has free sizes, {describe_shape(info.shape)}: set them with --shape"
            )
        shapes.setdefault(info.name, fixed)
    return shapes
