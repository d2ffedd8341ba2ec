"""Tiles for a model that was traced from code, and so holds only the way that the code went for one size."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from upfold.ir.conditions import Branch
from upfold.ir.passes import optimize
from upfold.pieces.network import Network
from upfold.pieces.picture import Picture
from upfold.pieces.splitter import Splitter
from upfold.pieces.tile_plan import TilePlan, check_shapes, naming_overlap
from upfold.pieces.tiling import Tile
from upfold.runtime.explain import describe_shape
from upfold.runtime.signature import Imported
from upfold.support.errors import Error
from upfold.support.recent import Recent
from upfold.support.types import Shape

# Traces the code for inputs of these shapes. None if the code itself refuses them.
Retrace = Callable[[tuple[Shape, ...]], Imported | None]

_MOST_TRACES = 4  # code that pads a picture only if it must has that many ways


class TracedSplitter(Splitter):
    """Padding a picture to a size that the trace holds for would change the result."""

    def __init__(self, network: Network, retrace: Retrace | None) -> None:
        super().__init__(network)
        self._retrace = retrace
        self._others: Recent[Splitter] = Recent(_MOST_TRACES)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_retrace": None}

    def _plan(self, shapes: tuple[Shape, ...], tile: Tile, overlap: Tile, lazy: bool) -> TilePlan:
        check_shapes(self._network, shapes)
        with naming_overlap():
            splitter = self._for(shapes) if overlap is None else self
        return Splitter._plan(splitter, shapes, tile, overlap, lazy)

    def _for(self, shapes: tuple[Shape, ...]) -> Splitter:
        if not (reason := _departure(self._network, shapes)):
            return self
        for _, other in self._others.items():
            if not _departure(other._network, shapes):
                return other
        if not self._retrace:
            raise Error(
                f"{reason}, and the model has no copy of the module to trace again. "
                "Call from_torch with an example of these sizes"
            )
        logging.getLogger("upfold.torch").info("the module is traced again: %s", reason)
        if not (imported := self._retrace(shapes)):
            return self
        network = replace(self._network, imported=replace(imported, graph=optimize(imported.graph)))
        return self._others.put(shapes, Splitter(network))


def _departure(network: Network, shapes: tuple[Shape, ...]) -> str | None:
    """Why the trace may not be what the code does with these shapes."""
    for info, shape in zip(network.imported.inputs, shapes, strict=True):
        if not info.fits(shape):
            return f"the module was traced for {info.name!r} of shape {describe_shape(info.shape)} alone"
    try:
        Picture(network.imported.graph, shapes).check()
    except Error as refusal:
        return str(refusal) if isinstance(refusal, Branch) else None
    return None
