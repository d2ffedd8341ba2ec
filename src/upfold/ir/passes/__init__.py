"""Rewrites of a graph, one a file. Each gives the same results at every size that the graph takes."""

from upfold.ir.graph import Graph
from upfold.ir.passes.base import run_passes
from upfold.ir.passes.cancel_reshapes import cancel_reshapes
from upfold.ir.passes.cancel_transposes import cancel_transposes
from upfold.ir.passes.fold_pads import fold_pads
from upfold.ir.passes.fold_resizes import fold_resizes
from upfold.ir.passes.fold_scales import fold_into_producers, fold_into_readers
from upfold.ir.passes.fuse_maps import fuse_maps
from upfold.ir.passes.hoist_maps import hoist_maps
from upfold.ir.passes.hoist_masks import hoist_masks
from upfold.ir.passes.hoist_means import hoist_means
from upfold.ir.passes.hoist_slices import hoist_slices
from upfold.ir.passes.limit_ranks import limit_ranks
from upfold.ir.passes.merge_pointwise import merge_pointwise
from upfold.ir.passes.nest_concats import nest_concats
from upfold.ir.passes.share_indices import share_indices

# Transposes would hide neighbours from the folds, and so would fused expressions.
# A convolution that has changed places with a resize may have a new neighbour to merge with.
_PASSES = (
    share_indices,
    hoist_maps,
    hoist_masks,
    cancel_transposes,
    cancel_reshapes,
    fold_pads,
    fold_into_producers,
    fold_into_readers,
    hoist_means,
    hoist_slices,
    merge_pointwise,
    fold_resizes,
    merge_pointwise,
    nest_concats,
    fuse_maps,
    limit_ranks,
)


def optimize(graph: Graph) -> Graph:
    """An equivalent graph that is cheaper to run on any device."""
    return run_passes(graph, _PASSES)
