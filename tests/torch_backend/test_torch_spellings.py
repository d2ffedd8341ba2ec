"""Each operator, in its usual spellings, runs inside the region of the convolution before it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_compiled import Net, check_whole, compile_with_upfold, fresh_inference  # noqa: F401


def assigned(y):
    z = y.clone()
    z[:, :3] = y[:, 3:6] * 2
    z[0, ..., -1] = 0.5
    z[:, 1::2, None] = y[:1, :1, None, :1]
    z[..., 2:] += y[..., :-2]
    z[z > 1] = 1
    z[:, [0, 5]] = -3
    return z


def built_in_place(y):
    z = y.new_zeros(y.shape[0], 10, *y.shape[2:])
    z[:, 1:-1] = y
    return z.masked_fill_(z < 0, 2).addcmul_(z, z), torch.empty_like(y).copy_(y[:1]), y.exp().fill_(3)


def windows(y):
    y = F.pad(y, (0, -y.shape[3] % 2, 0, -y.shape[2] % 2)).permute(0, 2, 3, 1).roll((-1, 1), (1, 2))
    batch, height, width, channels = y.shape
    return y.view(batch, height // 2, 2, width // 2, 2, channels).transpose(2, 3).reshape(-1, 4, channels) + 1


def positions(y):
    rows, columns = torch.arange(y.shape[2]), torch.arange(1, 2 * y.shape[3] + 1, 2, dtype=torch.float32)
    grid = torch.stack(torch.meshgrid(rows + 0.5, columns, indexing="ij"))
    return y[:, :2] + grid / torch.tensor(y.shape[2:]).view(2, 1, 1), torch.linspace(-1, 1, y.shape[3]) * y


def causal(y):
    y = y.transpose(1, 3)
    mask = torch.ones(y.shape[2], y.shape[2], dtype=torch.bool).tril()
    hidden = torch.full_like(mask, -torch.inf, dtype=torch.float32).triu(1)
    attend = F.scaled_dot_product_attention
    return attend(y, y, y, mask), attend(y, y, y, hidden, scale=0.2), attend(y, y, y, is_causal=True)


def shared_heads(y):
    heads = y.flatten(2).unflatten(1, (4, 2)).mT
    return F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], enable_gqa=True)


def grid(y):
    return y[:, :2].permute(0, 2, 3, 1)


def picks(y):
    return y.argmax(1, keepdim=True)


CASES = {
    "trigonometry": lambda y: (y.sin(), torch.cos(y * 9), y.atan(), torch.atan2(y, y.flip(1))),
    "powers": lambda y: (
        y**3,
        y.abs().pow(0.3),
        2**y,
        torch.pow(y.abs(), y),
        (y.abs() + 0.1).log10(),
        y.expm1(),
    ),
    "rounding": lambda y: (y.round(), y.floor(), y.sign(), y % 0.7, y.div(0.3, rounding_mode="trunc")),
    "comparisons": lambda y: (
        y > 0,
        (y <= y.flip(1)) & ~(y == 0),
        torch.logical_or(y < -1, y.relu()),
        y.isnan(),
    ),
    "choices": lambda y: (torch.where(y > 0, y, 0.1), y.where(y < 0, -y), y.masked_fill(y[:, :1] > 0, -9)),
    "bounds": lambda y: (
        y.clamp(y.flip(1), y.abs()),
        torch.max(y, y.flip(1)),
        y.clamp_min(0),
        F.threshold(y, 0, 2),
    ),
    "casts": lambda y: (
        (y * 9).long(),
        (y.sigmoid() * 255).to(torch.uint8),
        (y > 0).float(),
        y.relu().bool(),
    ),
    "integers": lambda y: (picks(y) // 3 - 2, picks(y) % 3 / 2, picks(y).byte() * 77 // 2, picks(y) > 2.5),
    "truths": lambda y: (
        (y > 0) * (y < 1),
        (y > 0) + (y > 1),
        (y > 0).sum(1),
        (y > 1).any(2),
        (y > -1).all(1),
    ),
    "rare activations": lambda y: (
        F.glu(y, 1),
        F.celu(y, 2),
        F.logsigmoid(y),
        F.softsign(y),
        y.lerp(-y, 0.2),
        torch.rsub(y, 1, alpha=3),
    ),
    "sums": lambda y: (y.sum(), y.mean(1), torch.sum(y, axis=(0, 3), keepdims=True), y.amin(-1), y.prod(1)),
    "spreads": lambda y: (
        y.var(1),
        y.std((2, 3), unbiased=False),
        torch.var(y, False),
        *torch.var_mean(y, 3),
    ),
    "lengths": lambda y: (y.norm(dim=1), y.norm(1, (2, 3), True), F.normalize(y), y.logsumexp(2)),
    "extremes": lambda y: (
        *y.max(1),
        y.min(),
        y.argmin(),
        y.topk(3, 1).values,
        *y.relu().sort(dim=2, descending=True, stable=True),
        y.cumsum(3),
    ),
    "norms": lambda y: (
        F.layer_norm(y, y.shape[2:]),
        F.rms_norm(y, y.shape[3:]),
        y.log_softmax(1),
        y.softmax(0),
    ),
    "products": lambda y: (
        y @ y.mT,
        torch.einsum("bchw,bdhw->bcd", y, y),
        y[0].baddbmm(y[0] @ y[0].mT, y[1]),
    ),
    "attention": causal,
    "shared heads": shared_heads,
    "pieces": lambda y: [
        p * 2 for p in (*y.unbind(1)[::5], *y.split([3, 5], 1), *y.chunk(2, 3), *y.split(6, 1))
    ],
    "joins": lambda y: (torch.stack([y, -y], -1), torch.cat([y, picks(y)], axis=1), y.repeat(2, 1, 2, 1)),
    "copies": lambda y: (
        y.repeat_interleave(2, 1),
        y.tile(2),
        y[:, :1].expand(-1, 3, -1, -1) + 1,
        y.flip(2, 3),
    ),
    "views": lambda y: (
        y[1, -2][None] + 1,
        y.movedim(1, -1) + 1,
        y.select(2, -1) + 1,
        y[:, None, ::3, 1] + 1,
        y.roll(5),
    ),
    "indices": lambda y: (
        y[:, [5, -1, 2]],
        y[:, picks(y)[0, 0, 0], :, picks(y)[1, 0, 0] % 3],
        y.gather(1, picks(y)),
    ),
    "tables": lambda y: (F.embedding(picks(y), y[0, :, 0]), y.index_select(1, picks(y).flatten()[:5])),
    "scatters": lambda y: (
        y.scatter(1, picks(y), y + 1),
        y.scatter_add(1, picks(y), y),
        y.scatter(1, picks(y), 2),
    ),
    "assignments": assigned,
    "built in place": built_in_place,
    "windows": windows,
    "positions": positions,
    "sizes as numbers": lambda y: y / y.shape[2] ** 0.5 + y.size(3) * 2,
    "sampling": lambda y: (
        F.grid_sample(y, grid(y), align_corners=False),
        F.grid_sample(y, grid(y), "bicubic", "reflection", True),
        F.affine_grid(y[:, :2, :3, 0], y.shape, False),
    ),
    "cubic": lambda y: (
        F.interpolate(y, scale_factor=1.7, mode="bicubic"),
        F.interpolate(y, scale_factor=1.01, mode="bicubic"),
        F.interpolate(y, (5, 20), mode="bicubic", align_corners=True),
    ),
    "antialiased": lambda y: (
        F.interpolate(y, (4, 11), mode="bicubic", antialias=True),
        F.interpolate(y, scale_factor=(0.6, 1.01), mode="bilinear", antialias=True),
    ),
    "adaptive": lambda y: (
        F.adaptive_avg_pool2d(y, (2, 3)),
        F.adaptive_max_pool2d(y, 4),
        F.interpolate(y, 3, mode="area"),
    ),
    "patches": lambda y: (F.unfold(y, 3, padding=1, stride=2), F.pixel_unshuffle(y[..., :4, :6], 2)),
    "frames": lambda y: (y.unfold(2, 3, 2) * 2, F.fold(y[..., :3, :4].flatten(2), (3, 4), 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_stay_inside_the_region(name):
    model = Net(lambda net, x: CASES[name](net.conv(x)), conv=nn.Conv2d(8, 8, 3, padding=1))
    check_whole(model, torch.randn(2, 8, 9, 7))
    torch.compiler.reset()
    compiled = compile_with_upfold(model)
    for shape in ((3, 8, 9, 7), (4, 8, 13, 11)):
        x = torch.randn(shape)
        torch._dynamo.maybe_mark_dynamic(x, (0, 2, 3))
        check_whole(model, x, compiled=compiled)
