"""The methods that `upfold tune` found best, stored for each device. The files are a disposable cache."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from upfold.backends.cache_folder import cache_folder, write_whole
from upfold.backends.opencl.lowering.convolution import candidates
from upfold.backends.opencl.lowering.problem import Method, Problem
from upfold.backends.opencl.target import Target


def best_method(problem: Problem) -> Method:
    """A stored name only ever picks among the methods that suit the problem."""
    methods, name = candidates(problem), _stored(problem.target).get(problem.signature)
    return next((method for method in methods if method.name == name), methods[0])


def store(target: Target, names: Mapping[str, str]) -> Path:
    """Adds the names of methods, by their problems' signatures. Returns the file."""
    path = _path(target)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_whole(path, json.dumps({**_stored(target), **names}, indent=1).encode())
    return path


def _stored(target: Target) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_path(target).read_bytes()))
    return {}


def _path(target: Target) -> Path:
    return cache_folder() / "opencl" / f"{hashlib.sha256(target.name.encode()).hexdigest()[:16]}.json"
