"""Reading a model's bytes, whatever its format."""

import io
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from upfold.support.errors import Error
from upfold.support.limits import MOST_FILE_BYTES, OverLimit, check_limit

_TFLITE_MARK = b"TFL3"  # follows the offset of a FlatBuffer's root
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Contents:
    data: bytes
    path: Path | None  # absolute; None for a model given as bytes or through a pipe
    what: str  # how messages refer to it


Source = str | os.PathLike[str] | bytes | Contents


def is_tflite(source: Source) -> bool:
    return read_source(source).data[4:8] == _TFLITE_MARK


def read_source(source: Source) -> Contents:
    if isinstance(source, Contents):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        check_limit("bytes", memoryview(source).nbytes, MOST_FILE_BYTES)
        contents = Contents(bytes(source), None, "the data given")
    elif isinstance(source, str | os.PathLike):
        contents = _read_path(Path(os.fsdecode(source)))
    else:
        raise Error(f"source must be a path or bytes, got {type(source).__name__}")
    if contents.data.startswith(b"version https://git-lfs"):
        raise Error(f"{contents.what} is a Git LFS pointer, not a model: fetch the file with `git lfs pull`")
    return contents


def _read_path(path: Path) -> Contents:
    what = repr(str(path))
    if "\0" in str(path):
        raise Error(f"cannot read {what}: a path cannot hold a null character")
    try:
        status = path.stat()
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise Error(f"{what} is a device, not a model")
        check_limit("bytes", status.st_size, MOST_FILE_BYTES)
        with path.open("rb") as file:
            if stat.S_ISREG(status.st_mode):
                return Contents(file.read(status.st_size), path.absolute(), what)
            return Contents(_read_pipe(file), None, what)
    except OSError as error:
        raise Error(f"cannot read {what}: {error.strerror}") from None


def _read_pipe(pipe: io.BufferedReader) -> bytes:
    data = io.BytesIO()
    while data.write(pipe.read(_CHUNK_BYTES)):
        if data.tell() > MOST_FILE_BYTES:
            raise OverLimit(f"the model has more bytes than the limit of {MOST_FILE_BYTES:,}")
    return data.getvalue()
