"""Operators that stand in for PyTorch's recurrent layers and `max_pool1d`, which would fix the length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upfold.frontends.torch.operators import RECURRENT

_library = torch.library.Library("upfold", "FRAGMENT")  # type: ignore[no-untyped-call]
for _kind in RECURRENT:
    _library.define(  # type: ignore[no-untyped-call]
        f"{_kind}(Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, "
        "float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
    )

    @torch.library.register_fake(f"upfold::{_kind}", lib=_library)  # type: ignore[untyped-decorator]
    def _recurrent_shapes(input: Tensor, hx: Sequence[Tensor], *settings: Any) -> list[Tensor]:
        width = hx[0].shape[-1] * (1 + settings[-2])
        return [input.new_empty((*input.shape[:2], width)), *(state.new_empty(state.shape) for state in hx)]


_library.define(  # type: ignore[no-untyped-call]
    "max_pool1d(Tensor input, int[1] kernel_size, int[1] stride, int[1] padding, int[1] dilation, "
    "bool ceil_mode) -> Tensor"
)


@torch.library.register_fake("upfold::max_pool1d", lib=_library)  # type: ignore[untyped-decorator]
def _pool_shape(input: Tensor, *settings: Any) -> Tensor:
    windows = ([*setting, other] for setting, other in zip(settings, (1, 1, 0, 1), strict=False))
    return input.new_empty(torch.max_pool2d(input[..., None], *windows, settings[-1]).shape[:-1])  # type: ignore[call-arg,arg-type]


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # with them, the function has another name
) -> Any:
    return torch.ops.upfold.max_pool1d(
        input, kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    )


def recurrent(name: str, input: Tensor, hx: Any, *settings: Any) -> tuple[Tensor, ...]:
    return tuple(getattr(torch.ops.upfold, name)(input, list(hx) if name == "lstm" else [hx], *settings))
