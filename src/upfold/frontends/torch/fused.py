"""Fused operators in plainer ones, where PyTorch has no such decomposition.

The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` are among them.
The parameters are in the order of ATen's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the type of a mask with a row for each sample


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projected = functional.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        projected = tuple(map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (torch.unflatten(x, -1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (uses_gelu, norms_first, eps), weights = arguments[:6], arguments[6:9], arguments[9:17]
    mask, mask_type = (*arguments[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        activation: Any = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *weights[4:6])), *weights[6:])

    for block, (gain, offset) in ((attend, weights[:2]), (feed_forward, weights[2:4])):
        if norms_first:
            x = x + block(functional.layer_norm(x, gain.shape, gain, offset, eps))
        else:
            x = functional.layer_norm(x + block(x), gain.shape, gain, offset, eps)
    return x


def _variance_and_mean(x: Tensor, dim: Any = None, *, keepdim: bool = False, **keywords: Any) -> Any:
    return x.var(dim, keepdim=keepdim, **keywords), x.mean(dim, keepdim)


FUSED: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.var_mean.correction: _variance_and_mean,
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
