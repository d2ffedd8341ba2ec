"""The graph under construction, in terms of the file's tensors and axis order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np

from upfold.support.errors import Unsupported
from upfold.frontends.tflite.file import MOST_ELEMENTS, SourceOperator, SourceTensor
from upfold.frontends.tflite.value import Value, file_axes, file_shape, graph_axis, graph_shape
from upfold.ir.draft import Draft
from upfold.ir.encoding import Quantized
from upfold.ir.expr.core import Expr, Operand, Scalar
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.graph import Graph
from upfold.ir.names import FreshNames
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Concat, Copy, Pad, Reshape
from upfold.support.errors import Error
from upfold.support.limits import Tally
from upfold.support.types import MAX_RANK, DType, Op, Shape

# Arithmetic on shapes must be folded. A larger result could be a way to fill the memory.
LARGEST_FOLDED = 2**16


class Builder:
    """An argument called `like` gives a result's type and quantization, never its shape.

    The graph has names of its own. The file's appear only in labels.
    """

    def __init__(self, tensors: dict[str, SourceTensor]) -> None:
        self.draft = Draft(FreshNames(()))
        # They follow from run-time shapes, so they cannot be counted ahead as other constants are.
        self.gather_positions = Tally("or more positions to store for its gathers", 2**27)
        self.nearest_lines = Tally("or more rows and columns that nearest resizes make", 2**24)
        self.spliced_lines = Tally("or more rows and columns whose position float32 changes", 2**14)
        self._tensors = tensors
        self._inputs: list[str] = []
        self._declared: dict[str, Value] = {}
        self._values: dict[str, Value] = {}  # by the file's names
        self._shapes: dict[str, Shape] = {}  # by the graph's names, in its axis order
        self._sized_nodes = 0
        self._before_reshape: dict[str, Value] = {}

    def declared(self, name: str) -> Value:
        if name not in self._declared:
            tensor = self._tensors[name]
            self._declared[name] = Value(
                tensor.shape, tensor.dtype, tensor.quantization(), tensor.quantized_axis
            )
        return self._declared[name]

    def source_tensor(self, operator: SourceOperator, index: int) -> SourceTensor:
        return self._tensors[operator.inputs[index]]

    def value(self, name: str) -> Value:
        if name not in self._values:
            tensor, declared = self._tensors[name], self.declared(name)
            # Otherwise its maker was refused. A stand-in lets later operators show what else is missing.
            self._values[name] = (
                replace(declared, array=tensor.array()) if tensor.stored else self._source(declared)
            )
        return self._values[name]

    def input(self, operator: SourceOperator, index: int) -> Value:
        if not operator.has_input(index):
            raise Error(f"input {index} is missing")
        return self.value(operator.inputs[index])

    def add_input(self, name: str) -> None:
        x = self._source(self.declared(name))
        self._inputs.append(x.name)
        if x.offset:
            self.draft.dtypes[x.name] = "int8"
            x = self.emit(Elementwise(Operand(0) + x.offset), [x], x)
        self._values[name] = x

    def output_type(self, operator: SourceOperator) -> Value:
        return self.declared(operator.outputs[0])

    def define(self, name: str, result: Value) -> None:
        """Like LiteRT, this works out shapes afresh, and takes the stored values as the file scales them."""
        if name in self._values:  # the cut makes an input of it
            return
        like = self.declared(name)
        if result.dtype != like.dtype:
            raise Error(f"it gives {result.dtype}, but its output is declared as {like.dtype}")
        self._values[name] = replace(like, shape=result.shape, name=result.name, array=result.array)

    def finish(self, outputs: list[str]) -> Graph:
        unclaimed = {node.output for node in self.draft.nodes}
        results = []
        for output in outputs:
            self.draft.labels = (output,)
            y = self.value(output)
            name = self.tensor(y)
            if y.offset or name not in unclaimed:
                op = Elementwise(Operand(0) - y.offset) if y.offset else Copy()
                name = self.draft.append(op, [name], cast(DType, y.dtype.name))
            unclaimed.discard(name)
            results.append(name)
        return self.draft.graph(self._inputs, results)

    def tensor(self, x: Value) -> str:
        """The graph's name for `x`, as the input of a node."""
        if x.array is None:
            return x.name
        _check_shape(x.shape)
        values = np.array(x.stored_values().transpose(file_axes(x.rank)), order="C")
        return self.draft.new_constant("constant", values)

    def quantized(self, x: Value) -> Quantized:
        return Quantized(self.tensor(x), x.encoding)

    def made(self, name: str, like: Value) -> Value:
        """The tensor `name`, whose nodes were just added to the draft."""
        pending, self._sized_nodes = self.draft.nodes[self._sized_nodes :], len(self.draft.nodes)
        for node in pending:
            shapes = [self._shape(source) for source in node.inputs]
            self._shapes[node.output] = _check_shape(node.op.output_shape(*shapes))
        return Value(file_shape(self._shape(name)), like.dtype, like.quantization, name=name)

    def emit(self, op: Op, inputs: Sequence[Value], like: Value) -> Value:
        return self.made(self.draft.append(op, [self.tensor(x) for x in inputs], like.storage), like)

    def broadcast(self, inputs: Sequence[Value]) -> list[Value]:
        """`inputs` with leading axes of size 1 up to a common rank."""
        rank = max(x.rank for x in inputs)
        return [self.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in inputs]

    def apply(self, function: Callable[..., Expr], inputs: Sequence[Value], like: Value) -> Value:
        """`function` takes an expression for each input's stored value, with NumPy's broadcasting."""
        inputs = self.broadcast(inputs)
        whole = Elementwise(function(*map(Operand, range(len(inputs)))))
        shape = whole.output_shape(*[x.shape for x in inputs])
        if _can_fold(inputs, shape):
            stored = evaluate(whole.expr, [x.stored_values() for x in inputs])
            with np.errstate(all="ignore"):
                array = np.broadcast_to(stored - np.float32(like.offset), shape).astype(like.dtype)
            return Value(shape, like.dtype, like.quantization, array=array)
        operands: dict[Value, Expr] = {}
        arguments = [
            Scalar(float(x.stored_values().item()))
            if x.array is not None and x.array.size == 1
            else operands.setdefault(x, Operand(len(operands)))
            for x in inputs
        ]
        return self.emit(Elementwise(function(*arguments)), list(operands), like)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if prod(shape) != prod(x.shape) or min(shape, default=0) < 0:
            raise Error(f"cannot reshape {x.shape} to {shape}")
        if shape == x.shape:
            return x
        if x.array is not None:
            return replace(x, shape=_check_shape(shape), array=x.array.reshape(shape))
        source = self._before_reshape.get(x.name, x)
        if shape == source.shape:
            return replace(x, shape=shape, name=source.name)
        result = self.emit(Reshape(graph_shape(shape), "channels_last"), [source], x)
        self._before_reshape[result.name] = source
        return result

    def crop(self, x: Value, ranges: Sequence[range]) -> Value:
        """The part of `x` within a range of step 1 along each axis."""
        if x.array is not None:
            part = np.asarray(x.array[tuple(slice(kept.start, kept.stop) for kept in ranges)])
            return replace(x, shape=part.shape, array=part)
        pads = tuple((-ranges[axis].start, ranges[axis].stop - x.shape[axis]) for axis in file_axes(x.rank))
        return self.emit(Pad(pads), [x], x) if any(map(any, pads)) else x

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0]
        if any(x.rank != first.rank or x.dtype != first.dtype for x in parts):
            raise Error(f"cannot join {', '.join(f'{x.dtype} {x.shape}' for x in parts)}")
        shape = Concat(axis).output_shape(*[x.shape for x in parts])
        if _can_fold(parts, shape):
            return replace(first, shape=shape, array=np.concatenate([x.known("a part") for x in parts], axis))
        return self.emit(Concat(graph_axis(axis, first.rank)), parts, first)

    def _source(self, declared: Value) -> Value:
        name = self.draft.fresh("input")
        self._shapes[name] = _check_shape(graph_shape(declared.shape))
        if declared.storage != "float32":
            self.draft.dtypes[name] = declared.storage
        return replace(declared, name=name)

    def _shape(self, name: str) -> Shape:
        return self._shapes[name] if name in self._shapes else self.draft.constants[name].shape


def _can_fold(inputs: Sequence[Value], shape: Shape) -> bool:
    return all(x.array is not None for x in inputs) and prod(shape) <= LARGEST_FOLDED


def _check_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise Unsupported(f"more than {MAX_RANK} axes")
    if not 0 < prod(shape) <= MOST_ELEMENTS:
        raise Unsupported(f"a tensor of {prod(shape)} elements")
    return shape
