"""Rewrites of a graph, one a file. All but `attach_epilogues` need no shapes, and come before it."""

import numpy as np

from upfold.ir.graph import Graph
from upfold.ir.passes.drop_dead import drop_dead
from upfold.ir.passes.fold_pads import fold_pads
from upfold.ir.passes.fold_resizes import fold_resizes
from upfold.ir.passes.fold_scales import fold_into_producers, fold_into_readers
from upfold.ir.passes.fuse_elementwise import fuse_elementwise
from upfold.ir.passes.hoist_means import hoist_means
from upfold.ir.passes.merge_pointwise import merge_pointwise

# A rewrite may leave dead nodes behind, which would count as readers in the next. Folding resizes comes
# last because it makes epilogues, which the others do not expect.
_REWRITES = (
    fold_pads,
    fold_into_producers,
    fold_into_readers,
    hoist_means,
    merge_pointwise,
    fuse_elementwise,
    fold_resizes,
)


def optimize(graph: Graph) -> Graph:
    """An equivalent graph that is cheaper to run at every input size."""
    graph = drop_dead(graph)
    with np.errstate(all="ignore"):  # folds check their results, and step back from any that are not finite
        for rewrite in _REWRITES:
            graph = drop_dead(rewrite(graph))
    return graph
