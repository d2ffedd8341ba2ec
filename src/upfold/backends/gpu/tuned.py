"""The methods that `upfold tune` found best, stored for each device. The files are a disposable cache."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from upfold.backends.cache_folder import cache_folder, write_whole
from upfold.backends.gpu.lowering.convolution import candidates
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.gpu.target import Target
from upfold.support.errors import Error

# An entry takes about 200 bytes, and each version of a driver gets a file.
_MOST_ENTRIES, _MOST_FILES = 2048, 16
# Only such files are ever deleted: the folder is the user's choice, and may hold others.
_FILES = "[0-9a-f]" * 16 + ".json"


def best_methods() -> Callable[[Problem], Method]:
    """A choice of methods for one program, which reads a device's file once."""
    stored = cache(_stored)

    def choose(problem: Problem) -> Method:
        # A stored name only ever picks among the methods that suit the problem, so any file is harmless.
        methods, name = candidates(problem), stored(problem.target.name).get(problem.signature)
        return next((method for method in methods if method.name == name), methods[0])

    return choose


def store(target: Target, names: Mapping[str, str]) -> Path:
    """Adds the names of methods, by their problems' signatures. Returns the file."""
    entries = [*(entry for entry in _stored(target.name).items() if entry[0] not in names), *names.items()]
    try:
        path = _path(target.name)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, json.dumps(dict(entries[-_MOST_ENTRIES:]), indent=1).encode())
    except OSError as error:
        raise Error(
            f"the tuning cannot be stored ({error}): set UPFOLD_CACHE_DIR to a folder that you can write"
        ) from None
    # Another process may be deleting too, and then finishes the job.
    with suppress(OSError):
        for oldest in sorted(path.parent.glob(_FILES), key=lambda file: file.stat().st_mtime)[:-_MOST_FILES]:
            oldest.unlink()
    return path


def _stored(device: str) -> dict[str, str]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(names := json.loads(_path(device).read_bytes()), dict):
            return names
    return {}


def _path(device: str) -> Path:
    return cache_folder() / "opencl" / f"{hashlib.sha256(device.encode()).hexdigest()[:16]}.json"
