"""Well-known networks as PyTorch modules, with random weights, and an input shape for each."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def dcgan_generator() -> nn.Module:
    """Radford et al.'s, for 64 x 64 pictures."""
    layers: list[nn.Module] = []
    for index, (wide, narrow) in enumerate(pairwise((100, 512, 256, 128, 64))):
        stride, padding = (2, 1) if index else (1, 0)
        layers += [nn.ConvTranspose2d(wide, narrow, 4, stride, padding, bias=False)]
        layers += [nn.BatchNorm2d(narrow), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh())


def _normalized(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class UNet(nn.Module):
    """Ronneberger et al.'s at half its width, with padding and batch normalization."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        upward = list(pairwise(widths[::-1]))
        self.encoders = nn.ModuleList(self._block(*pair) for pair in pairwise((3, *widths)))
        self.enlargers = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in upward)
        self.decoders = nn.ModuleList(self._block(2 * narrow, narrow) for _, narrow in upward)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        first, second = _normalized(inputs, outputs, 3), _normalized(outputs, outputs, 3)
        return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders:
            x = encoder(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for enlarger, decoder, skip in zip(self.enlargers, self.decoders, skips[-2::-1], strict=True):
            x = decoder(torch.cat([skip, enlarger(x)], 1))
        return self.head(x)


class _DilatedResiduals(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()

        def step(dilation: int) -> list[nn.Module]:
            padding = dilation * (kernel // 2)
            return [nn.LeakyReLU(0.1), nn.Conv1d(channels, channels, kernel, 1, padding, dilation)]

        self.branches = nn.ModuleList(nn.Sequential(*step(dilation), *step(1)) for dilation in (1, 3, 5))

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.branches:
            x = branch(x) + x
        return x


class HifiGanGenerator(nn.Module):
    """Kong et al.'s V1, with its weight normalization removed as for inference. V2 has a width of 128."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.first = nn.Conv1d(80, width, 7, padding=3)
        self.enlargers, self.stages = nn.ModuleList(), nn.ModuleList()
        for rate in (8, 8, 2, 2):
            self.enlargers.append(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))
            width //= 2
            self.stages.append(nn.ModuleList(_DilatedResiduals(width, kernel) for kernel in (3, 7, 11)))
        self.last = nn.Conv1d(width, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for enlarger, blocks in zip(self.enlargers, self.stages, strict=True):
            x = enlarger(functional.leaky_relu(x, 0.1))
            total = blocks[0](x)
            for block in blocks[1:]:
                total += block(x)
            x = total / len(blocks)
        return torch.tanh(self.last(functional.leaky_relu(x)))


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        layers = [*_normalized(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
        layers += [*_normalized(wide, wide, 3, stride, wide), nn.ReLU6(inplace=True)]
        self.layers = nn.Sequential(*layers, *_normalized(wide, outputs, 1))
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def mobilenet_v2() -> nn.Module:
    """Sandler et al.'s."""
    layers, width = [*_normalized(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (outputs, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            layers.append(_InvertedResidual(width, outputs, 1 if block else stride, 6 if stage else 1))
            width = outputs
    layers += [*_normalized(width, 1280, 1), nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(1280, 1000))


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "dcgan": (dcgan_generator, (16, 100, 1, 1)),
    "unet": (UNet, (1, 3, 256, 256)),
    "hifigan": (HifiGanGenerator, (1, 80, 64)),
    "mobilenet-v2": (mobilenet_v2, (1, 3, 224, 224)),
}


def calibrated(model: nn.Module, x: Tensor) -> nn.Module:
    """In evaluation mode, with batch normalization fitted to `x`, so that the signal does not die out."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(x)
    return model.eval()
