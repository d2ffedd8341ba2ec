"""Converters for attention and rotary embeddings."""

import math

from upfold.frontends.axes import check_broadcasts, check_size
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import attention as composites
from upfold.ir.composites.indexing import take
from upfold.ir.composites.positions import iota
from upfold.ir.composites.shaping import unsqueeze
from upfold.ir.dims import Size
from upfold.ir.ops.pad import Pad
from upfold.ir.values import Value, constant

_SWAP_HEADS = (0, 2, 1, 3)


def attention(b: Builder, node: Call) -> list[Value]:
    """Its softmax is taken in float32 whatever `softmax_precision` says."""
    scale = node.number("scale", 1.0) if "scale" in node.attributes else None
    softcap, shown = node.number("softcap", 0.0), node.integer("qk_matmul_output_mode", 0)
    if shown not in range(4):
        raise Malformed(f"qk_matmul_output_mode must be 0 to 3, got {shown}")
    if len({node.value(index).rank for index in range(3)}) > 1 or node.has_input(4) != node.has_input(5):
        raise Malformed("it needs three inputs of one rank, and both or neither of the past ones")
    query, key, value = (
        _by_head(b, node, node.real(index), name)
        for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    if scale is None:
        scale = composites.usual_scale(node.decided(query.shape[3], "the size of a head"))
    past: Size = 0
    if node.has_input(4):
        key, value = (_after(b, node.real(index), new) for index, new in ((4, key), (5, value)))
        past = node.value(4).shape[2]
    complaint = ("its queries, keys and values do not fit: {}, {}, {}", query.shape, key.shape, value.shape)
    b.require.same_shape(key.shape[:3], value.shape[:3], *complaint)
    b.require.equal(query.shape[0], key.shape[0], *complaint)
    masks = _masks(b, node, (*query.shape[:3], key.shape[2]), past)
    output, *matrices = composites.attention(b, query, key, value, *masks, scale=scale, softcap=softcap)
    b.require.equal(output.shape[1], query.shape[1], *complaint)
    return [_like(b, output, node.value()), key, value, matrices[shown]]


def rotary_embedding(b: Builder, node: Call) -> Value:
    interleaved, turned = node.flag("interleaved"), node.integer("rotary_embedding_dim", 0)
    x = _by_head(b, node, node.real(), "num_heads")
    depth = turned or x.shape[3]
    check_size(b, depth % 2, 0, "it turns pairs, so it cannot take {} values of each head", depth)
    rotated, factors = b.slice(x, 3, 0, depth), []
    for table in (node.real(1), node.real(2)):
        if table.rank + (node.value(3).rank - 1 if node.has_input(3) else 0) != 3:
            raise Malformed(f"its cosines and sines cannot have the shape {table.shape}")
        rows = take(b, table, node.value(3), 0, from_end=False) if node.has_input(3) else table
        check_size(b, rows.shape[2], depth // 2, "it needs {} angles, got {}", depth // 2, rows.shape[2])
        factors.append(unsqueeze(b, rows, [1]))
        check_broadcasts(b, factors[-1], (*x.shape[:3], depth // 2))
    parts = [composites.rotate(b, rotated, factors[0], factors[1], interleaved)]
    if depth != x.shape[3]:
        parts.append(b.slice(x, 3, depth, x.shape[3] - depth))
    return _like(b, b.concat(parts, 3), node.value())


def _by_head(b: Builder, node: Call, x: Value, attribute: str) -> Value:
    """(batch, heads, length, depth), from that or from (batch, length, heads * depth)."""
    if x.rank == 4:
        return x
    if x.rank != 3 or (heads := node.integer(attribute)) < 1:
        raise Malformed(f"it needs 4 axes, or 3 and a positive {attribute}; got shape {x.shape}")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)


def _like(b: Builder, y: Value, given: Value) -> Value:
    """Undoes what `_by_head` did to `given`."""
    batch, heads, length, depth = y.shape
    return y if given.rank == 4 else b.reshape(b.transpose(y, _SWAP_HEADS), (batch, length, heads * depth))


def _after(b: Builder, past: Value, new: Value) -> Value:
    if past.rank != 4 or past.dtype != new.dtype:
        raise Malformed(f"past keys and values need 4 axes and the new ones' type, got {past}")
    return b.concat([past, new], 2)


def _masks(b: Builder, node: Call, scores: tuple[Size, ...], past: Size) -> list[Value]:
    (batch, _, queries, keys), masks, offset = scores, [], constant(past)
    if node.has_input(3):
        mask = b.raise_rank(node.value(3), 4)
        mask = b.cast(mask, node.value().dtype) if mask.is_integer else mask
        if (missing := keys - mask.shape[-1]) and node.file.opset >= 24:  # until then it only broadcasts
            b.require.at_least(missing, 0, "its mask of shape {} is longer than {} keys", mask.shape, keys)
            pads = (*[(0, 0)] * (mask.rank - 1), (0, missing))
            mask = b.add(Pad(pads, value=0 if mask.dtype == "bool" else -math.inf), mask)
        check_broadcasts(b, mask, scores)
        masks.append(mask)
    if node.has_input(6):
        lengths = b.reshape(node.value(6), (batch, 1, 1, 1))
        masks.append(b.map(lambda key, length: key < length, iota(b, keys), lengths))
        offset = b.map(lambda length, queries: length - queries, lengths, constant(queries))
    behind, ahead = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    ahead = 0 if node.flag("is_causal") else ahead
    if max(behind, ahead) >= 0:
        masks.append(
            composites.band_mask(b, queries, keys, offset, *(n if n >= 0 else None for n in (behind, ahead)))
        )
    return masks


_ATTENTION = (
    *("is_causal", "kv_num_heads", "left_window_size", "q_num_heads", "qk_matmul_output_mode"),
    *("right_window_size", "scale", "softcap", "softmax_precision"),
)

OPERATORS = {
    "Attention": Operator(attention, _ATTENTION, 7),
    "RotaryEmbedding": Operator(rotary_embedding, ("interleaved", "num_heads", "rotary_embedding_dim"), 4),
}
