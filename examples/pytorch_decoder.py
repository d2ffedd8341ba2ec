"""Trains a small decoder to enlarge pictures eightfold, then times it with and without upfold.

It needs the `torch` extra and no files: the pictures are made up.
"""

import timeit
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def make_decoder() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 128, 3, padding=1), nn.ReLU()]
    for wide, narrow in pairwise((128, 64, 32)):
        layers += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1), nn.BatchNorm2d(narrow), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


def make_pictures(count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Small codes, and the blobs of colour that they stand for."""
    codes = torch.randn(count, 3, side, side)
    return codes, functional.interpolate(codes, scale_factor=8, mode="bicubic").tanh()


def milliseconds(model: nn.Module, codes: torch.Tensor) -> float:
    return 1e3 * min(timeit.repeat(lambda: model(codes), number=1, repeat=20))


def main() -> None:
    torch.manual_seed(0)
    decoder = make_decoder()
    fast = torch.compile(decoder, backend="upfold")  # the only line that names upfold
    codes, pictures = make_pictures(1, 48)
    optimizer = torch.optim.Adam(decoder.parameters(), lr=2e-3)

    for stage in ("before training", "after 50 steps", "after 100 steps"):
        if stage != "before training":
            decoder.train()
            for _ in range(50):  # a call that needs gradients runs in PyTorch
                batch, wanted = make_pictures(8, 4)
                optimizer.zero_grad()
                functional.mse_loss(fast(batch), wanted).backward()
                optimizer.step()
        decoder.eval()
        with torch.no_grad():  # this one runs in upfold, with the weights as they are now
            result = fast(codes)
            error, difference = functional.mse_loss(result, pictures), (result - decoder(codes)).abs().max()
        print(f"{stage}: mean squared error {error:.3f}, at most {difference:.0e} from eager mode")

    with torch.no_grad():
        for side in (48, 32, 64):
            codes, _ = make_pictures(1, side)
            eager, compiled = milliseconds(decoder, codes), milliseconds(fast, codes)
            print(f"{8 * side} x {8 * side}: eager {eager:.1f} ms, upfold {compiled:.1f} ms")


if __name__ == "__main__":
    main()
