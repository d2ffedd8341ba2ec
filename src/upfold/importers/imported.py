"""What every importer returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from upfold.graph.graph import Graph


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model. A free axis has the file's name for its size, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Imported:
    """`inputs` and `outputs` match the graph's by position; the graph's own names may differ.

    The graph may rely on the sizes that `inputs` fix, so whoever runs it must check them.
    """

    graph: Graph
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
