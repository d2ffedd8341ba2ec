"""From a file to a model."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from upfold.api.model import Model
from upfold.api.staged_model import StagedModel
from upfold.frontends.refusals import Malformed
from upfold.frontends.source import Source, is_tflite, read_source
from upfold.frontends.staging import Allowed
from upfold.ir.conditions import Limit, has_limits
from upfold.ir.graph import Graph
from upfold.runtime.arguments import check_target
from upfold.runtime.signature import Imported
from upfold.runtime.staged.segments import Staged
from upfold.support.errors import Error, OutOfMemory
from upfold.support.lazy import importing
from upfold.support.limits import OverLimit
from upfold.support.types import DEFAULT_NUMERICS, Array, Method, Numerics, Precision

if TYPE_CHECKING:
    from upfold.api.mixed_model import MixedModel
    from upfold.frontends.onnx.cut import Cut
    from upfold.frontends.onnx.file import ModelFile


def load(
    source: Source,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    method: Method = "auto",
    precision: Precision = "float32",
    device: str = "cpu",
    fallback: bool = True,
) -> Model:
    """Reads an ONNX or TFLite model from a path or from bytes.

    `inputs` and `outputs` name tensors at which to cut the graph. ONNX Runtime, if it is installed, runs the
    ONNX nodes that upfold cannot. With `fallback=False` such a model is refused, with all of them listed.
    `signature` takes one of a TFLite file's, and the inputs and outputs then have its names.
    `precision` is the least accuracy that products may have.
    """
    numerics = Numerics(method, precision)
    check_target("channels_first", numerics, device)
    try:
        read, file_and_cut = _read(source, inputs, outputs, signature, numerics, device, fallback)
        if isinstance(read, Model):
            return read
        if fallback and device == "cpu" and file_and_cut and find_spec("onnxruntime"):
            return (_Limited if isinstance(read, Imported) else _LimitedStaged)(read, numerics, *file_and_cut)
        return (
            Model(read, numerics, device)
            if isinstance(read, Imported)
            else StagedModel(read, numerics, device)
        )
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("there is not enough memory to load the model") from None


def imported_graphs(source: Source, device: str, signature: str | None = None) -> dict[str, Graph]:
    """What `load` gives to the passes, by title: the model's graph, or its segments, or upfold's regions."""
    check_target("channels_first", DEFAULT_NUMERICS, device)
    read, _ = _read(source, None, None, signature, DEFAULT_NUMERICS, device, True)
    if isinstance(read, Imported):
        return {"The graph": read.graph}
    if isinstance(read, Staged):
        if read.first is None:
            raise Error(f"the model has no graph until it is called, because {read.cause}")
        return {f"Segment {number}": it.graph for number, it in enumerate(read.first.segments, 1)}
    return {f"Region {number}": graph for number, graph in enumerate(read._imported_regions(), 1)}


def _read(
    source: Source,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    signature: str | None,
    numerics: Numerics,
    device: str,
    fallback: bool,
) -> "tuple[Imported | Staged | MixedModel, tuple[ModelFile, Cut] | None]":
    """With the file and its cut, if upfold may refuse a call that the network takes."""
    contents = read_source(source)
    # Layers do without the importers, and TFLite models without protobuf.
    if is_tflite(contents):
        with importing("upfold.frontends.tflite"):
            from upfold.frontends.tflite import import_tflite

        return import_tflite(contents, inputs, outputs, signature), None
    if signature is not None:
        raise Error(f"signature is only for TFLite models, and {contents.what} is none")
    with importing("upfold.frontends.onnx"):
        from upfold.frontends.onnx import cut_graph, declares_ranks, import_network, read_model

    file = read_model(contents)
    del contents  # protobuf has its own copy
    cut = cut_graph(file.model.graph, inputs, outputs)
    try:
        read = import_network(file, cut, _allowed(device, fallback))
        limited = read.specialize if isinstance(read, Staged) else has_limits(read.graph.signature.conditions)
        return read, (file, cut) if limited else None
    except Error as error:
        # A node may only seem malformed, where an input's rank had to be guessed.
        malformed = isinstance(error, Malformed) and declares_ranks(file.model, cut)
        if not fallback or malformed or isinstance(error, OverLimit | OutOfMemory):
            raise
        refusal = str(error)
    if not find_spec("onnxruntime"):
        raise Error(f"{refusal}. With upfold's onnxruntime extra, ONNX Runtime runs what upfold cannot")
    return _mixed(file, cut, numerics, device, refusal), None


def _allowed(device: str, fallback: bool) -> Allowed:
    """ONNX Runtime takes a new value at no cost, where upfold would compile for it."""
    if not fallback or not find_spec("onnxruntime"):
        return Allowed.WEIGHTS
    return Allowed.SIZES if device == "cpu" else Allowed.SETTINGS


def _mixed(file: "ModelFile", cut: "Cut", numerics: Numerics, device: str, refusal: str) -> "MixedModel":
    with importing("onnxruntime"):
        from upfold.api.mixed_model import MixedModel

    return MixedModel(file, cut, numerics, device, refusal)


class _Limited(Model):
    """upfold runs it alone, but for calls at a `Limit`. Those go to a mixed model."""

    def __init__(self, imported: Any, numerics: Numerics, file: "ModelFile", cut: "Cut") -> None:
        super().__init__(imported, numerics)
        self._make_mixed = partial(_mixed, file, cut, numerics, "cpu")
        self._mixed: MixedModel | None = None

    def explain(self, shapes: Mapping[str, Any]) -> str:
        try:
            return super().explain(shapes)
        except Limit as limit:
            return f"A mixed model takes these sizes: {limit}.\n{self._beyond(limit).explain(shapes)}"

    def _run(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        try:
            return super()._run(arrays)
        except Limit as limit:
            try:
                return self._beyond(limit)._run(arrays)
            except Error as error:
                raise type(error)(f"{limit}. {error}") from None

    def _beyond(self, limit: Limit) -> "MixedModel":
        if self._mixed is None:
            self._mixed = self._make_mixed("upfold does not take these sizes")
        logging.getLogger("upfold.onnxruntime").info("A mixed model takes the call: %s", limit)
        return self._mixed


class _LimitedStaged(_Limited, StagedModel):
    """A variant that is refused is such a limit too."""
