"""Reading a model's bytes, whatever its format."""

import os
from dataclasses import dataclass
from pathlib import Path

from upfold.errors import Error

Source = str | os.PathLike[str] | bytes

_TFLITE_MARK = b"TFL3"  # follows the offset of a FlatBuffer's root


@dataclass(frozen=True)
class Contents:
    data: bytes
    folder: Path | None  # None for a model given as bytes
    what: str  # how messages refer to it


def is_tflite(source: Source) -> bool:
    """Goes by content alone. A source that cannot be read is left for `read_source` to report."""
    if isinstance(source, bytes | bytearray | memoryview):
        return source[4:8] == _TFLITE_MARK
    # A pipe would lose the bytes that are read here.
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return False
    try:
        with open(source, "rb") as file:
            return is_tflite(file.read(8))
    except OSError:
        return False


def read_source(source: Source) -> Contents:
    if isinstance(source, bytes | bytearray | memoryview):
        data, folder, what = bytes(source), None, "the data given"
    elif not isinstance(source, str | os.PathLike):
        raise Error(f"source must be a path or bytes, got {type(source).__name__}")
    else:
        path = Path(source)
        folder, what = path.absolute().parent, repr(str(path))
        try:
            data = path.read_bytes()
        except OSError as error:
            raise Error(f"cannot read {what}: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{what} is a Git LFS pointer, not a model: fetch the file with `git lfs pull`")
    return Contents(data, folder, what)
