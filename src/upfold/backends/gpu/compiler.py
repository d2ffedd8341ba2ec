"""Compiles a graph into kernels that take their sizes at run time."""

from functools import partial
from math import prod

from upfold.backends.axes import NHWC
from upfold.backends.derived import Detacher, known_values
from upfold.backends.faults import FAULT_WORDS
from upfold.backends.gpu.executable import Executable
from upfold.backends.gpu.kernels.attention import WIDEST_HEAD
from upfold.backends.gpu.kernels.tensors import Setting
from upfold.backends.gpu.lowering.nodes import HOSTS, Lowering, inner_tensors
from upfold.backends.gpu.precision import half_type, keeps_float32, narrow_tensors
from upfold.backends.gpu.prologues import attach_prologues
from upfold.backends.gpu.target import Target
from upfold.backends.guards import Specializer
from upfold.backends.items import item_bytes
from upfold.backends.layouts import lay_out
from upfold.backends.placement import tensors_of
from upfold.backends.rows import fuse_rows
from upfold.ir.dims import Dims, Size, Sizes, product, size_formula
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.attention import Attention
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.indexing import CheckIndex
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.reduce import Reduce
from upfold.ir.ops.window import Window
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.ir.passes.fuse_attention import fuse_attention
from upfold.ir.passes.overlap_add import overlap_add
from upfold.ir.passes.split_by_axis import split_except
from upfold.ir.passes.widen_float16 import widen_float16
from upfold.ir.values import Value
from upfold.support.types import Numerics, Shape, compute_type

# Kernels work out offsets for outputs a little past the edge too: up to this many strides.
_OVERHANG = 16
_MOST_PACKING = 16  # how many times larger than a weight its packed form may be
# The pixels that one work-group, or one cluster, reduces sooner than two kernels would.
_MOST_POOLED = (1 << 12, 1 << 14)


def prepare(graph: Graph, numerics: Numerics, target: Target) -> Graph:
    """The rewrites that suit this back end at every size."""
    graph, dtype = overlap_add(graph), half_type(numerics)
    products = {node.inputs[0].dtype for node in graph.nodes if isinstance(node.op, Conv | Dot)}
    if products == {"float16"} and numerics.method != "direct":
        dtype = "float16"
    if dtype and target.builds_on_demand and target.dialect.has_tensor_cores:
        graph = _with_attention(widen_float16(narrow_products=False)(graph), numerics)
        return narrow_tensors(split_except(graph, partial(_stays_whole, target)), dtype, numerics)
    return split_except(widen_float16(narrow_products=True)(graph), partial(_stays_whole, target))


def _with_attention(graph: Graph, numerics: Numerics) -> Graph:
    if any(isinstance(node.op, Dot) and keeps_float32(node, numerics) for node in graph.nodes):
        return graph
    fused = fuse_attention(graph)
    widths = (x.shape[-1] for node in fused.nodes if isinstance(node.op, Attention) for x in node.inputs[:3])
    return fused if all(isinstance(width, int) and 0 < width <= WIDEST_HEAD for width in widths) else graph


def _stays_whole(target: Target, node: Node) -> bool:
    """Whether one kernel takes all its axes."""
    if not isinstance(node.op, Reduce):
        return not isinstance(node.op, Pad) or bool(node.op.axes)
    x, axes = node.inputs[0], node.op.axes
    terms, most = product(x.shape[axis] for axis in axes), _MOST_POOLED[target.dialect.has_clusters]
    return (
        min(axes, default=0) >= 2
        and compute_type(x.dtype) == "float32"
        and isinstance(terms, int)
        and terms <= most
    )


def compile_graph(graph: Graph, sizes: Sizes, lowering: Lowering, target: Target) -> Executable:
    specializer = Specializer(sizes)
    fused = attach_epilogues(HOSTS, specializer.same_shape)(graph)
    layouts = lay_out(fused, None, partial(lowering.required_order, inner_tensors(fused)))
    if target.builds_on_demand:
        specializer.fact(_scale, *(x.shape for x in graph.inputs))
    # To other operators axis 1 is like any other, and may be a length that varies.
    for node in layouts.nodes:
        for value in (node.inputs[0], node.output) if node.op.channels_first else ():
            if layouts.orders[value] == NHWC:
                specializer.assume(value.shape[1])
    layouts = attach_prologues(fuse_rows(layouts))
    arrays = layouts.inputs + layouts.outputs
    if checks := any(isinstance(node.op, CheckIndex) for node in layouts.nodes):
        arrays += (Value("int64", (FAULT_WORDS,)),)
    buffers = layouts.shared_buffers(
        ((node.output, *tensors_of(node)) for node in layouts.nodes),
        {value: sizes[_bytes(value)] for value in layouts.orders},
    )
    groups = [*([value] for value in arrays), *buffers]
    memory = {value: number for number, group in enumerate(groups) for value in group}
    wide = _needs_64_bits(graph, specializer)
    setting = Setting(
        target, wide, specializer, layouts, memory, Detacher(known_values(graph)), lowering.is_narrow(target)
    )
    nodes = [node for node in layouts.nodes if setting.channels(node.output) != 0]
    steps = [lowering.step(setting, node, number) for number, node in enumerate(nodes)]
    return Executable(
        graph.signature,
        specializer.guards,
        target,
        tuple(steps),
        tuple(map(_bytes, arrays)),
        tuple(tuple(dict.fromkeys(map(_bytes, group))) for group in buffers),
        checks,
    )


def _scale(*shapes: Shape) -> int:
    """Tiles are chosen anew once the largest input has doubled or halved."""
    return max(map(prod, shapes), default=0).bit_length()


def _bytes(value: Value) -> Size:
    return product(value.shape) * item_bytes(value.dtype)


def _needs_64_bits(graph: Graph, specializer: Specializer) -> bool:
    """Whether some offset may not fit 32 bits."""
    shapes = {x.shape for x in (*graph.outputs, *(x for node in graph.nodes for x in node.inputs))}
    slid = set[tuple[Dims, tuple[Window, ...]]]()
    for node in graph.nodes:
        if isinstance(node.op, Conv | Pool):
            slid.update((x.shape, node.op.windows) for x in (node.inputs[0], node.output))
            shapes.update((_MOST_PACKING, *x.shape) for x in node.inputs[1:])
    padded = {(batch + 1, depth, *map(_padded, sizes, windows)) for (batch, depth, *sizes), windows in slid}
    # A bit is spared for sums of offsets, which a padded shape has allowed for already.
    return specializer.fact(_reaches, 2**30, *shapes) or specializer.fact(_reaches, 2**31, *padded)


def _padded(size: Size, window: Window) -> Size:
    pads = sum(size_formula(abs, amount) for amount in window.pads(size))
    return size + pads + 2 * window.span + _OVERHANG * window.stride * window.dilation


def _reaches(limit: int, *shapes: Shape) -> bool:
    """An empty tensor's strides are numbers of a kernel too."""
    return any(prod(filter(None, shape)) >= limit for shape in shapes)
