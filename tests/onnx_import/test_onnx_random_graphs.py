"""Seeded random networks against ONNX Runtime with its optimizations off."""

import random

import pytest
from onnx_sketch import Sketch, assert_matches_onnxruntime

ACTIVATIONS = ["Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "Elu", "Softplus", "Erf", "Mish", "Abs"]


class RandomNetwork:
    """Each block takes a tensor and its channel count, and returns those of its result."""

    def __init__(self, seed, rank):
        self.s = Sketch(seed=seed)
        self.pick = random.Random(seed).choice
        self.rank = rank
        self.channels = self.pick([1, 3, 8, 20])

    def build(self, depth):
        x, channels = self.s.input("n", self.channels, *"dhw"[-self.rank :]), self.channels
        blocks = [self.conv, self.conv, self.residual, self.gate, self.branches, self.hourglass, self.pad]
        outputs = []
        for _ in range(depth):
            x, channels = self.pick(blocks)(x, channels)
            if self.pick([True, False, False, False]):
                outputs.append(x)
        last, _ = self.pick([self.join, self.shuffle, self.resize, self.pool, self.conv])(x, channels)
        return self.s.model(*outputs, last)

    def each(self, *choices):
        return [self.pick(choices) for _ in range(self.rank)]

    def same_conv(self, x, before, after):
        groups = self.pick([g for g in (1, 1, 2, before) if before % g == 0 and after % g == 0])
        kernel, dilations = [self.pick([1, 3, 3, 2, 5])] * self.rank, [self.pick([1, 1, 1, 2])] * self.rank
        totals = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        starts = [self.pick([total // 2, total // 2, total]) for total in totals]
        pads = starts + [total - start for total, start in zip(totals, starts, strict=True)]
        return self.s.conv(x, before, after, kernel, groups, dilations=dilations, pads=pads)

    def conv(self, x, channels):
        after = self.pick([channels, 1, 5, 8, 16, 24])
        y = self.same_conv(x, channels, after)
        for _ in range(self.pick([0, 1, 2, 3])):
            match self.pick(["norm", "scale", "activation", "activation"]):
                case "norm":
                    y = self.s.batch_norm(y, after)
                case "scale":
                    shape = self.pick([(), (after, *[1] * self.rank)])
                    y = self.s.node(self.pick(["Mul", "Add", "Sub", "PRelu"]), y, self.s.normal(*shape))
                case _:
                    y = self.s.node(self.pick(ACTIVATIONS), y)
        return y, after

    def residual(self, x, channels):
        y = self.same_conv(*self.conv(x, channels), channels)
        return self.s.node(self.pick(["Add", "Add", "Sub", "Max"]), *self.pick([(x, y), (y, x)])), channels

    def gate(self, x, channels):
        s, ones = self.s, [1] * self.rank
        axes = self.pick([list(range(2, self.rank + 2))] * 2 + [[-1]])
        gate = s.node("Relu", s.conv(s.node("ReduceMean", x, axes), channels, 4, ones))
        gate = s.node(self.pick(["Sigmoid", "HardSigmoid"]), s.conv(gate, 4, channels, ones))
        y = s.node("Mul", x, gate)
        return self.pick([y, s.node("Add", x, y)]), channels

    def branches(self, x, channels):
        pooled = self.s.node("MaxPool", x, kernel_shape=[2] * self.rank, auto_pad="SAME_UPPER")
        parts = [self.pick([self.conv(x, channels), (x, channels), (pooled, channels)]) for _ in range(2)]
        parts.append(self.conv(x, channels))
        return self.s.node("Concat", *(name for name, _ in parts), axis=1), sum(count for _, count in parts)

    def hourglass(self, x, channels):
        if self.pick([True, False]):
            x, _ = self.pool(x, channels)
        else:
            x = self.s.conv(
                x, channels, channels, [3] * self.rank, strides=[2] * self.rank, pads=[1, 1] * self.rank
            )
        if self.pick([True, False]):
            return self.conv(*self.resize(x, channels))
        geometry = {"strides": [2] * self.rank, "pads": self.each(0, 1) + [0] * self.rank}
        groups = self.pick([1, channels])
        return self.s.conv(x, channels, channels, self.each(2, 3, 4), groups, True, **geometry), channels

    def pool(self, x, channels):
        geometry = {"kernel_shape": self.each(2, 3), "strides": self.each(1, 2), "pads": [1, 1] * self.rank}
        if self.pick([True, False]):
            return self.s.node("MaxPool", x, ceil_mode=self.pick([0, 1]), **geometry), channels
        return self.s.node("AveragePool", x, count_include_pad=self.pick([0, 1]), **geometry), channels

    def resize(self, x, channels):
        # ONNX Runtime has no linear resize of a tensor with one spatial axis, and
        # rounds positions unless the scale is exact.
        mode = self.pick(["nearest", "linear"]) if self.rank > 1 else "nearest"
        coordinates = self.pick(["half_pixel", "asymmetric"])
        scales = [1.0, 1.0, *self.each(2.0, 2.0, 1.0)]
        return self.s.node(
            "Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates
        ), channels

    def pad(self, x, channels):
        pads = [0, 0, *self.each(0, 1, 2), 0, 0, *self.each(0, 1, 2)]
        mode = self.pick(["constant", "constant", "edge", "reflect", "wrap"])
        return self.conv(self.s.node("Pad", x, pads, self.pick([0.0, 0.5]), mode=mode), channels)

    def join(self, x, channels):
        axis = self.pick([0, *range(2, self.rank + 2)])
        return self.s.node("Concat", x, self.same_conv(x, channels, channels), x, axis=axis), channels

    def shuffle(self, x, channels):
        if self.rank != 2:
            return self.join(x, channels)
        y = self.same_conv(x, channels, 12)
        return self.s.node("DepthToSpace", y, blocksize=2, mode=self.pick(["DCR", "CRD"])), 3


SIZES = {1: [(9,), (50,), (5003,)], 2: [(5, 6), (17, 23), (131, 94)], 3: [(5, 6, 7), (14, 21, 26)]}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.also_on_opencl(every=11)
def test_random_network(seed):
    rank = [2, 2, 1, 2, 2, 3][seed % 6]
    network = RandomNetwork(seed, rank)
    model = network.build(depth=4)
    shapes = [(batch, network.channels, *size) for batch, size in zip([2, 1, 1], SIZES[rank], strict=False)]
    assert_matches_onnxruntime(model, *([shape] for shape in [*shapes, shapes[0]]))
