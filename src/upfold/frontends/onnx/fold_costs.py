"""What evaluating a node on constants would take, worked out from their shapes."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from math import ceil, prod

import numpy as np

from upfold.frontends.onnx.file import MOST_AXES
from upfold.frontends.onnx.source_node import SourceNode
from upfold.support.types import Array

# Their result is no larger than their first input.
_SHRINKING = ("Flatten", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_WIDEST = 8  # bytes


def result_bytes(node: SourceNode, arrays: list[Array]) -> int:
    """An upper bound. Arrays that do not suit the node may raise whatever NumPy does."""
    values = arrays[-1] if node.op_type == "Where" else arrays[0]
    return _result_elements(node, arrays) * (_WIDEST if node.op_type.startswith("Cast") else values.itemsize)


def summed_terms(node: SourceNode, arrays: list[Array]) -> int:
    if node.op_type in ("Gemm", "MatMul"):
        depth = arrays[0].shape[0 if node.integer("transA", 0) else -1]
        return _result_elements(node, arrays) * int(depth)
    return arrays[0].size if node.op_type.startswith("Reduce") else 0


def broadcast_elements(shapes: Iterable[Sequence[int]]) -> int:
    """An empty axis counts as 1, because a reduction can make it that."""
    return prod(max(1, *sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))


def _result_elements(node: SourceNode, arrays: list[Array]) -> int:
    first, last = arrays[0], arrays[-1]
    match node.op_type:
        case "Concat":
            return sum(array.size for array in arrays)
        case "Expand":
            return broadcast_elements([first.shape, listed_sizes(last)])
        case "Tile":
            return broadcast_elements([first.shape]) * broadcast_elements([listed_sizes(last)])
        case "Gather":
            return broadcast_elements([np.delete(first.shape, node.integer("axis", 0)).tolist()]) * last.size
        case "Range":
            start, limit, delta = (array.item() for array in arrays)
            return max(ceil(float((limit - start) / delta)), 0)
        case "Gemm":
            rows = first.shape[node.integer("transA", 0) != 0]
            columns = arrays[1].shape[node.integer("transB", 0) == 0]
            return broadcast_elements([(rows, columns), *(bias.shape for bias in arrays[2:])])
        case "MatMul":
            return broadcast_elements([(*first.shape[:-1], 1), (*last.shape[:-2], 1, *last.shape[1:][-1:])])
        case kind if kind in _SHRINKING:
            return first.size
        case kind if kind.startswith(("Cast", "Reduce")):
            return broadcast_elements([first.shape])
    return broadcast_elements(array.shape for array in arrays)


def listed_sizes(shape: Array) -> list[int]:
    if shape.dtype.kind != "i" or shape.ndim > 1 or shape.size > MOST_AXES:
        raise ValueError(f"an array of {shape.dtype} and shape {shape.shape} cannot list sizes")
    return list(shape.ravel().tolist())
