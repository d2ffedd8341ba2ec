"""From a file to a model."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from upfold.api.model import Model
from upfold.frontends.refusals import Malformed
from upfold.frontends.source import Source, is_tflite, read_source
from upfold.ir.graph import Graph
from upfold.runtime.arguments import check_target
from upfold.runtime.signature import Imported
from upfold.support.errors import Error, OutOfMemory
from upfold.support.lazy import importing
from upfold.support.limits import OverLimit
from upfold.support.types import Method

if TYPE_CHECKING:
    from upfold.api.mixed_model import MixedModel


def load(
    source: Source,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    method: Method = "auto",
    device: str = "cpu",
    fallback: bool = True,
) -> Model:
    """Reads an ONNX or TFLite model from a path or from bytes.

    `inputs` and `outputs` name tensors at which to cut the graph. ONNX Runtime, if it is installed, runs the
    ONNX nodes that upfold cannot. With `fallback=False` such a model is refused, with all of them listed.
    """
    check_target("channels_first", method, device)
    try:
        read = _read(source, inputs, outputs, method, device, fallback)
        return Model(read, method, device) if isinstance(read, Imported) else read
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("there is not enough memory to load the model") from None


def imported_graphs(source: Source, device: str) -> dict[str, Graph]:
    """What `load` gives to the passes, by title: the model's graph, or that of each region of upfold's."""
    check_target("channels_first", "auto", device)
    read = _read(source, None, None, "auto", device, True)
    if isinstance(read, Imported):
        return {"The graph": read.graph}
    return {f"Region {number}": graph for number, graph in enumerate(read._imported_regions(), 1)}


def _read(
    source: Source,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    method: Method,
    device: str,
    fallback: bool,
) -> "Imported | MixedModel":
    contents = read_source(source)
    # Layers do without the importers, and TFLite models without protobuf.
    if is_tflite(contents):
        with importing("upfold.frontends.tflite"):
            from upfold.frontends.tflite import import_tflite

        return import_tflite(contents, inputs, outputs)
    with importing("upfold.frontends.onnx"):
        from upfold.frontends.onnx import cut_graph, declares_ranks, import_cut, read_model

    file = read_model(contents)
    del contents  # protobuf has its own copy
    cut = cut_graph(file.model.graph, inputs, outputs)
    try:
        return import_cut(file, cut)
    except Error as error:
        # A node may only seem malformed, where an input's rank had to be guessed.
        malformed = isinstance(error, Malformed) and declares_ranks(file.model, cut)
        if not fallback or malformed or isinstance(error, OverLimit | OutOfMemory):
            raise
        refusal = str(error)
    if not find_spec("onnxruntime"):
        raise Error(f"{refusal}. With upfold's onnxruntime extra, ONNX Runtime runs what upfold cannot")
    with importing("onnxruntime"):
        from upfold.api.mixed_model import MixedModel

    return MixedModel(file, cut, method, device, refusal)
