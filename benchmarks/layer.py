"""The description of one layer to be timed: a line of a layer list."""

import json
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Self

KINDS = {
    "conv_transpose": "transposed",
    "depthwise": "depthwise",
    "upsample": "upsample",
    "conv": "other conv",
}


@dataclass(frozen=True)
class Layer:
    """`size` is the input's; `pads` holds every axis's start, then every axis's end, as in ONNX."""

    name: str
    op: str
    batch: int
    channels: int
    size: tuple[int, ...]
    out_channels: int = 0
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    scale: tuple[int, ...] = ()
    mode: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{key: tuple(it) if isinstance(it, list) else it for key, it in fields.items()})

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def padding(self) -> list[tuple[int, int]]:
        return list(zip(self.pads[: self.rank], self.pads[self.rank :], strict=True))

    @property
    def reach(self) -> tuple[int, ...]:
        """The kernel's extent once dilated."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def output_size(self) -> tuple[int, ...]:
        if self.op == "upsample":
            return tuple(size * scale for size, scale in zip(self.size, self.scale, strict=True))
        axes = zip(self.size, self.reach, self.stride, map(sum, self.padding), strict=True)
        if self.transposed:
            return tuple((size - 1) * stride + reach - pad for size, reach, stride, pad in axes)
        return tuple((size + pad - reach) // stride + 1 for size, reach, stride, pad in axes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels, *self.size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels or self.channels, *self.output_size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.transposed:
            return (self.channels, self.out_channels // self.groups, *self.kernel)
        return (self.out_channels, self.channels // self.groups, *self.kernel)

    @property
    def flops(self) -> int:
        """The direct method's multiplications and additions, so a fast transform can pass the peak."""
        if self.op == "upsample":
            return 0
        positions = prod(self.size if self.transposed else self.output_size)
        return 2 * self.batch * positions * prod(self.weight_shape)

    def with_batch(self, batch: int) -> Self:
        return replace(self, batch=batch)

    def with_unit_axis(self, axis: int) -> Self:
        """The same work with one more spatial axis, of length one, at `axis`."""

        def insert(values: tuple[int, ...], unit: int = 1) -> tuple[int, ...]:
            return (*values[:axis], unit, *values[axis:]) if values else ()

        return replace(
            self,
            size=insert(self.size),
            kernel=insert(self.kernel),
            stride=insert(self.stride),
            dilation=insert(self.dilation),
            scale=insert(self.scale),
            pads=insert(self.pads[: self.rank], 0) + insert(self.pads[self.rank :], 0),
        )


def read_layers(path: Path) -> list[Layer]:
    try:
        return [Layer.from_json(json.loads(line)) for line in path.read_text().splitlines() if line.strip()]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a layer list: {error}") from None
