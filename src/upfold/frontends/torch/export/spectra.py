"""Complex numbers while a module is traced: each tensor of them is two real ones.

A Fourier transform of frames is a convolution, and so streams like one.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from upfold.support.errors import Error

# These treat the two parts alike and apart.
_LINEAR = {
    *("getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("contiguous", "clone", "detach", "cat", "stack", "pad", "narrow", "flip", "roll", "sum", "mean", "neg"),
}


class Complex:
    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = torch.broadcast_tensors(real, imag)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim"):
            return getattr(self.real, name)
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"upfold does not take {name!r} of a complex tensor")
        return lambda *arguments, **keywords: call(method, (self, *arguments), keywords)


def _add_operator(name: str) -> None:
    setattr(Complex, name, lambda *arguments: call(getattr(Tensor, name), arguments, {}, name))


for _name in ("getitem", "neg", "abs", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv"):
    _add_operator(f"__{_name}__")


def is_complex_call(name: str, args: Any) -> bool:
    return name in _SOURCES or any(isinstance(x, complex | Complex) for x in args)


def call(function: Any, args: Any, kwargs: Any, name: str = "") -> Any:
    name = (name or function.__name__).strip("_")
    if name in _LINEAR:
        given = tree_leaves(args[0])
        if all(isinstance(x, Complex) for x in given) and not kwargs.get("value"):
            parts = (tree_map_only(Complex, part, args) for part in (lambda z: z.real, lambda z: z.imag))
            return Complex(*(function(*part, **kwargs) for part in parts))
    if name not in _FUNCTIONS:
        raise Error(f"upfold does not take {name!r} of a complex tensor")
    return _FUNCTIONS[name](*args, **kwargs)


def _sum(a: Any, b: Any) -> Complex:
    a, b = (Complex(z, torch.zeros_like(z)) if isinstance(z, Tensor) else z for z in (a, b))
    return Complex(a.real + b.real, a.imag + b.imag)


def _product(a: Any, b: Any) -> Complex:
    a, b = (b, a) if isinstance(a, complex | Complex) and not isinstance(b, complex | Complex) else (a, b)
    if not isinstance(a, complex | Complex):
        return Complex(a * b.real, a * b.imag)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _quotient(a: Any, b: Any) -> Complex:
    if isinstance(b, complex | Complex):
        a, b = _product(a, b.conjugate() if isinstance(b, complex) else b.conj()), b.real**2 + b.imag**2
    return Complex(a.real / b, a.imag / b)


def _polar(abs: Tensor, angle: Tensor) -> Complex:
    return Complex(abs * angle.cos(), abs * angle.sin())


def _basis(
    length: int, window: Tensor | None, window_length: int | None, weights: Any = 1.0
) -> tuple[Tensor, Tensor]:
    """The filters for the bins' real and then imaginary parts, and the padded window."""
    turns = np.outer(np.arange(length // 2 + 1), np.arange(length)) % length / length
    # An imaginary part that is always zero must be exactly so, or its phase would flip.
    waves = np.stack([np.cos(2 * np.pi * turns), np.where(2 * turns % 1, -np.sin(2 * np.pi * turns), 0)])
    window = torch.ones(window_length or length) if window is None else window
    margin = length - len(window)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    return torch.from_numpy((waves * weights).astype(np.float32).reshape(-1, 1, length)) * window, window


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if onesided is False or align_to_window or isinstance(input, Complex):
        raise Error("upfold takes torch.stft of a real signal, one-sided and without align_to_window")
    x = input.reshape(-1, 1, input.shape[-1]) if input.ndim == 1 else input[:, None]
    x = functional.pad(x, (n_fft // 2,) * 2, pad_mode) if center else x
    filters, _ = _basis(n_fft, window, win_length, n_fft**-0.5 if normalized else 1.0)
    y = functional.conv1d(x, filters, stride=hop_length or n_fft // 4)
    parts = (y[0] if input.ndim == 1 else y).chunk(2, -2)
    return Complex(*parts) if return_complex else torch.stack(parts, -1)


def _istft(
    input: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if return_complex or input.shape[-2] != n_fft // 2 + 1:
        raise Error("upfold takes torch.istft of a one-sided spectrum")
    x, hop = torch.cat([input.real, input.imag], -2), hop_length or n_fft // 4
    x = x[None] if input.ndim == 2 else x
    # Every bin but the first and the middle one also stands for its mirror image.
    counts = np.where(2 * np.arange(n_fft // 2 + 1) % n_fft, 2, 1)[:, None]
    filters, window = _basis(n_fft, window, win_length, counts / (math.sqrt(n_fft) if normalized else n_fft))
    start = n_fft // 2 if center else 0
    crop = start if length is None else 0
    y = functional.conv_transpose1d(x, filters, stride=hop, padding=crop)
    y = y / functional.conv_transpose1d(
        torch.ones_like(x[:, :1]), window.square()[None, None], stride=hop, padding=crop
    )
    if length is not None:
        y = functional.pad(y, (-start, length + start - y.shape[-1]))
    return y[0, 0] if input.ndim == 2 else y[:, 0]


_SOURCES: dict[str, Callable[..., Any]] = {
    "complex": Complex,
    "polar": _polar,
    "view_as_complex": lambda input: Complex(*input.unbind(-1)),
    "stft": _stft,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_SOURCES,
    "istft": _istft,
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": lambda z: torch.hypot(z.real, z.imag),
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "conj": lambda z: Complex(z.real, -z.imag),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    **dict.fromkeys(("add", "radd"), _sum),
    "sub": lambda a, b: _sum(a, -b),
    "rsub": lambda a, b: _sum(-a, b),
    **dict.fromkeys(("mul", "rmul"), _product),
    **dict.fromkeys(("div", "truediv"), _quotient),
}
