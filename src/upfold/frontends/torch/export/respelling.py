"""Calls whose trace would differ from eager mode, if only at some sizes, spelled so that it does not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

_min: Callable[..., Any] = torch.sym_min
_max: Callable[..., Any] = torch.sym_max
_PLAIN_POOL = {"padding": 0, "dilation": 1, "return_indices": False, "divisor_override": None}


def _tensor_split(call: Any, input: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch would take the remainder of the example for that of every size."""
    given = dict(zip(("sections", "dim"), arguments, strict=False)) | keywords
    count, axis = given.get("sections"), given.get("dim", 0)
    if not isinstance(count, int) or count < 1 or isinstance(size := input.shape[axis], int):
        return call(input, *arguments, **keywords)
    edges = [n * (size // count) + _min(n, size % count) for n in range(count + 1)]
    lengths = [size // count + _min(_max(size % count - n, 0), 1) for n in range(count)]
    return tuple(map(partial(input.narrow, axis), edges, lengths))


def _pool(adaptive: Any, rank: int, call: Any, input: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """A kernel is fixed, unless it is all of the input."""
    given = dict(zip(("kernel_size", "stride"), arguments, strict=False)) | keywords
    is_plain = len(arguments) <= 2 and all(given.get(name, n) == n for name, n in _PLAIN_POOL.items())
    kernel = given.get("kernel_size")
    kernel = kernel if isinstance(kernel, tuple | list) else [kernel] * rank
    is_whole = len(kernel) == rank and all(
        isinstance(n, SymInt) and statically_known_true(n == size)
        for n, size in zip(kernel, input.shape[-rank:], strict=True)
    )
    return adaptive(input, 1) if is_whole and is_plain else call(input, *arguments, **keywords)


def _dropout(call: Any, input: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """A trace would copy the input, where eager mode gives it back and so shares later writes."""
    given = dict(zip(("p", "train"), arguments, strict=False)) | keywords
    drops = given["p"] and given.get("train", given.get("training"))
    return call(input, *arguments, **keywords) if drops else input


def _indexed(call: Any, input: Tensor, key: Any, *value: Any) -> Any:
    def signed(item: Any) -> Any:
        return slice(_signed(item.start), _signed(item.stop), item.step) if isinstance(item, slice) else item

    return call(input, tuple(map(signed, key)) if isinstance(key, tuple) else signed(key), *value)


def _signed(bound: Any) -> Any:
    """PyTorch gives a slice no size unless it can prove which end a bound counts from."""
    if not isinstance(bound, SymInt) or statically_known_true(bound >= 0) or statically_known_true(bound < 0):
        return bound
    return _max(bound, 0) if bound >= 0 else _min(bound, -1)


# Each takes the function that was called, and then its arguments.
RESPELLINGS: dict[str, Callable[..., Any]] = {
    "tensor_split": _tensor_split,
    "dropout": _dropout,
    "is_same_size": lambda call, input, other: input.shape == other.shape,
    **dict.fromkeys(("getitem", "setitem"), _indexed),
    **{
        f"{kind}_pool{rank}d": partial(_pool, getattr(functional, f"adaptive_{kind}_pool{rank}d"), rank)
        for kind in ("avg", "max")
        for rank in (1, 2, 3)
    },
}
