"""What streams and tiles need of a model."""

from dataclasses import dataclass

from upfold.backends.report import Runnable
from upfold.ir.dims import Sizes
from upfold.ir.graph import Graph
from upfold.ir.ops.conv import Conv
from upfold.pieces.axis import follow
from upfold.runtime.devices import make_program
from upfold.runtime.signature import Imported
from upfold.support.errors import Error
from upfold.support.types import Numerics


@dataclass(frozen=True, eq=False)
class Network:
    """The graph of `imported` is already optimized."""

    imported: Imported
    numerics: Numerics
    device: str

    def program(self, graph: Graph, tuned_for: Sizes) -> Runnable:
        return make_program(graph, self.numerics, self.device, tuned_for=tuned_for)

    def spatial_axes(self, index: int) -> range:
        """Of an input: all but its batch and its channels. Two axes are a batch of waveforms."""
        shape = self.imported.graph.inputs[index].shape
        rank = len(shape)
        if rank <= 2:
            return range(1, rank)
        channels, other = (rank - 1, 1) if self.imported.layout == "channels_last" else (1, rank - 1)
        # A file may depart from its format's layout, as tokens and converted models do. Its layers tell.
        has_weights = any(isinstance(node.op, Conv) for node in self.imported.graph.nodes)
        may_be_spatial = has_weights or not isinstance(shape[channels], int)
        if may_be_spatial and self._can_split(index, channels) and not self._can_split(index, other):
            channels = other
        return range(2, rank) if channels == 1 else range(1, rank - 1)

    def _can_split(self, index: int, axis: int) -> bool:
        graph = self.imported.graph
        try:
            follow(graph, {graph.inputs[index]: axis})
        except Error:
            return False
        return True
