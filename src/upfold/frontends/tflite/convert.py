"""The walk over a model's operators."""

from collections.abc import Sequence

import numpy as np

from upfold.frontends.refusals import Refusals
from upfold.frontends.source import Source, read_source
from upfold.frontends.tflite.calls import cut_subgraph
from upfold.frontends.tflite.file import Names, read_entry
from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.scope import Scope
from upfold.frontends.unsigned import release
from upfold.ir.builder import Builder
from upfold.runtime.signature import Imported, TensorInfo
from upfold.support.errors import Error, Unsupported
from upfold.support.limits import OverLimit


def import_tflite(
    source: Source,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> Imported:
    """The graph of a model or of one of its signatures, or its part between `inputs` and `outputs`."""
    contents = read_source(source)
    subgraph, input_names, output_names = read_entry(contents, signature)
    b, refusals = Builder(), Refusals()
    b.budget.store(len(contents.data))
    scope = Scope(b, subgraph.tensors)
    ends = [tensor for _, tensor in input_names], [tensor for _, tensor in output_names]
    cut = cut_subgraph(subgraph, scope, ends, _tensors(inputs, input_names), _tensors(outputs, output_names))
    for name in cut.inputs:
        try:
            subgraph.tensors[name].refuse_complex()
            scope.add_input(name)
        except Unsupported as reason:
            refusals.add_input(name, reason)
    for operator in cut.nodes:
        b.labels = (operator.label,)
        try:
            Operation(operator, subgraph, scope).convert()
        except Unsupported as reason:
            refusals.add_operator(operator.name, reason)
        except OverLimit:
            raise
        except Error as error:
            if not refusals:  # otherwise a stand-in for a refused tensor may be the cause
                raise Error(f"at node {operator.label!r}: {error}") from None
    refusals.raise_if_any()

    try:
        results = []
        for name in cut.outputs:
            b.labels = (name,)
            subgraph.tensors[name].refuse_complex()
            results.append(release(b, scope[name], subgraph.tensors[name].dtype))
        graph = b.graph(results)
    except Unsupported as reason:
        raise Error(f"the model has an output with {reason}, which upfold does not support") from None
    public_inputs = inputs or [name for name, tensor in input_names if tensor in cut.inputs]
    public_outputs = outputs or [name for name, _ in output_names]
    return Imported(
        graph,
        [_describe(scope, *pair) for pair in zip(public_inputs, cut.inputs, strict=True)],
        [_describe(scope, *pair) for pair in zip(public_outputs, cut.outputs, strict=True)],
        "channels_last",
    )


def _tensors(wanted: Sequence[str] | None, names: Names) -> Sequence[str] | None:
    """A signature's names stand for tensors. What is no list of names is left for the cut to refuse."""
    if isinstance(wanted, str) or not isinstance(wanted, Sequence):
        return wanted
    return [next((tensor for name, tensor in names if name == given), given) for given in wanted]


def _describe(scope: Scope, name: str, tensor_name: str) -> TensorInfo:
    tensor, sizes = scope.tensors[tensor_name], scope[tensor_name].shape
    shape = tuple([size if isinstance(size, int) else None for size in sizes])
    return TensorInfo(
        name, shape, np.dtype(tensor.dtype), tensor.quantization, stored_shape=scope.stored_shape(sizes)
    )
