"""The sizes for which a module goes the way that it went while it was traced."""

import os
from collections.abc import Iterable, Iterator
from traceback import FrameSummary
from typing import Any

from torch.fx import Graph

from upfold.frontends.torch.export import respelling
from upfold.frontends.torch.export.disguise import PYTORCH
from upfold.frontends.torch.export.functional import aten_name
from upfold.frontends.torch.export.sharing import Sharing, would_share
from upfold.frontends.torch.traced import example
from upfold.frontends.torch.translation import Translation
from upfold.ir.conditions import Branch
from upfold.ir.dims import Dim, Size, equal, less

Way = tuple[Size, str]  # 1 where it is kept to, and what the module does elsewhere


def require(translation: Translation, ways: Iterable[Way]) -> None:
    translation.builder.labels = ()
    for is_kept, otherwise in ways:
        message = f"for these sizes the module {otherwise}"
        translation.builder.require.equal(is_kept, 1, "{}", message, error=Branch)


def guards(translation: Translation, environment: Any) -> tuple[list[Way], list[Way]]:
    """What the module's own code asked of the sizes, and the equalities that PyTorch's formulas rely on.

    PyTorch's other guards only choose among its kernels and strides, or repeat the operators' own checks.
    """
    own, pytorchs = list[Way](), list[Way]()
    for guard in environment.guards if environment else ():
        where = guard.sloc.framework_loc
        helper = _helper(where)
        is_pytorchs = where.filename.startswith(PYTORCH) and not helper
        if guard.expr.is_Equality or not is_pytorchs:
            line = helper or f"{os.path.basename(where.filename)}:{where.lineno}"
            is_kept = translation.condition(environment.replace(guard.expr))
            otherwise = f"goes another way at {line} than it did for the example"
            (pytorchs if is_pytorchs else own).append((is_kept, otherwise))
    return own, pytorchs


def _helper(where: FrameSummary) -> str | None:
    """What the module called, if the frame only stands in for that while tracing."""
    if where.filename == respelling.__file__:
        return "a slice or a test of sizes"
    if where.name == "_tensor_min_max":
        return "a max() or min()"
    return "a math.pow()" if (where.line or "").startswith("math.pow =") else None


def squeezes(translation: Translation, graph: Graph) -> Iterator[Way]:
    """The trace keeps an axis of a free size, which PyTorch would drop where that is 1."""
    for node in (node for node in graph.nodes if aten_name(node) == "squeeze"):
        shape = example(node.args[0]).shape
        axes: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
        for axis in [axes] if isinstance(axes, int) else axes:
            if shape and isinstance(size := translation.size(shape[axis]), Dim):
                yield less(1, size), "would squeeze an axis of size 1 out"


def copies(translation: Translation, sharing: Sharing) -> Iterator[Way]:
    for link, shares in sharing.noticed.items():
        name, place = aten_name(link), link.meta["place"]
        call = f"{name}() in {place!r}" if place else f"{name}()"
        otherwise = (
            f"writes to a tensor that {call} would {'copy' if shares else 'share'}, unlike the example's"
        )
        yield equal(would_share(link, name, translation.size), int(shares)), otherwise
