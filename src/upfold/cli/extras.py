"""The packages of the `demo` extra, which only some commands need."""

from importlib.util import find_spec
from pathlib import Path

from upfold.support.errors import Error


def require(module: str) -> Path:
    """The folder of an installed package, found without importing it."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise Error(f"{module} is not installed: in upfold's source folder, run pip install '.[demo]'")
    return Path(spec.origin).parent
