"""Reads a model's inputs, and writes results without harming what is there."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from upfold.cli.disk import reserve
from upfold.cli.extras import require
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import Array, Layout, Shape

_LONGEST_NAME = 0xFFFF - len(".npy")  # in a zip archive


def split_name(argument: str, inputs: Sequence[TensorInfo]) -> tuple[str | None, str]:
    """NAME=VALUE as a pair. Without the name of one of `inputs` in front, all of it is the value."""
    for info in inputs:
        if argument.startswith(f"{info.name}="):
            return info.name, argument[len(info.name) + 1 :]
    return None, argument


def next_input(name: str | None, inputs: Sequence[TensorInfo], given: Mapping[str, object]) -> TensorInfo:
    """The input called `name`, or else the first that has no value yet."""
    for info in inputs:
        if info.name not in given and name in (None, info.name):
            return info
    names = [info.name for info in inputs]
    raise Error(f"the model takes each of the inputs {names} once, got a surplus {name or 'one'}")


def read_inputs(
    sources: Sequence[tuple[str | None, Path]],
    inputs: Sequence[TensorInfo],
    layout: Layout,
    scratch: Path | None = None,
) -> dict[str, Any]:
    """Arrays by input name, from .npy files, .npz files and pictures.

    With a `scratch` folder, pictures keep their size, and they and .npy files stay on the disk.
    """
    arrays: dict[str, Any] = {}
    for name, path in sources:
        if name is None and "=" in str(path) and not path.exists():
            names = [info.name for info in inputs]
            raise Error(f"{path} is neither a file nor NAME=FILE for one of the inputs {names}")
        if path.suffix.lower() in (".npy", ".npz"):
            stored = _read_arrays(path, mapped=scratch is not None)
            for key, array in stored.items():
                # An archive of one array can feed any input, whatever the array is called.
                by_key = len(stored) > 1 or (name is None and any(info.name == key for info in inputs))
                arrays[next_input(key if by_key else name, inputs, arrays).name] = array
        else:
            require("PIL")
            from upfold.cli.huge_pictures import HugePicture
            from upfold.cli.pictures import read_picture, to_input

            info = next_input(name, inputs, arrays)
            arrays[info.name] = (
                HugePicture(path, info, layout, scratch)
                if scratch
                else to_input(read_picture(path), info, layout)
            )
    return arrays


def _read_arrays(path: Path, mapped: bool) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if mapped and file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return {"": np.load(path, mmap_mode="r")}
            stored = np.load(file)
            return {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path} is not a whole .npy or .npz file of numbers") from None


def new_array_file(path: Path, shape: Shape, dtype: np.dtype[Any]) -> np.memmap[Any, Any]:
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    with path.open("r+b") as file:
        reserve(file)
    return array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npy file takes a lone array."""
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            (array,) = arrays.values()
            np.save(file, array)
        return
    # `np.savez` takes the names as keywords, so it cannot store an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name or len(name.encode()) > _LONGEST_NAME:
                raise Error(f"an .npz file cannot hold the output's name, {name[:100]!r}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


@contextmanager
def replacing(path: Path, inputs: Sequence[Path]) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block succeeds. `path` may not be one of `inputs`."""
    if path.exists() and not path.is_file():
        raise Error(f"the output {path} must be a file")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise Error(f"the output {path} is also an input: choose another with --output")
    try:
        temporary = tempfile.TemporaryDirectory(dir=path.parent, prefix=".upfold-")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    with temporary as folder:
        scratch = Path(folder, path.name)
        yield scratch
        scratch.replace(path)
