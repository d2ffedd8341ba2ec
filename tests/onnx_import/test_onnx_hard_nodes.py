"""Single nodes on which other libraries have gone wrong, against PyTorch in float64."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_sketch import Sketch, assert_close

import upfold

LINES = (Path(__file__).parents[2] / "cases" / "onnx_nodes.jsonl").read_text().splitlines()
CASES = [case for case in map(json.loads, LINES) if case["dtype"] == "float32"]


def linear(**keywords):
    def resize(x, size):
        return F.interpolate(x, size, mode="linear" if len(size) == 1 else "bilinear", **keywords)

    return resize


def ceil_of_thirds(x, size):
    picked = np.minimum(np.ceil((np.arange(30) + 0.5) / 3), 9).astype(int)
    return x[:, :, picked][..., picked]


def doubled_exactly(x, size):
    """PyTorch rounds positions to float32 even in float64, and is wrong past 2^22."""
    values = np.interp(np.arange(size[0]) / 2 - 0.25, np.arange(x.numel()), x.ravel())
    return torch.from_numpy(values)[None, None]


RESIZES = {
    "resize-nearest-tie": lambda x, size: x[..., [1, 5, 8, 11, 15, 18]],  # 4.5 and 14.5 round up
    "resize-unscaled-axes": ceil_of_thirds,
    "resize-align-corners-down": linear(align_corners=True),
    "resize-to-one": lambda x, size: x[..., :1],  # the specification puts a lone output at position 0
    "resize-tflite-half-pixel": linear(),
    "resize-long-1d": doubled_exactly,
}


def convolved(case, x, weight, bias):
    """PyTorch without padding, padded or cropped here as the specification says."""
    attributes, rank = case["attrs"], x.ndim - 2
    strides, dilations = (np.array(attributes.get(name, [1] * rank)) for name in ("strides", "dilations"))
    common = {
        "stride": strides.tolist(),
        "dilation": dilations.tolist(),
        "groups": attributes.get("group", 1),
    }
    wanted = np.array(case["expected_shape"][2:])
    before, after = np.array(attributes.get("pads", [0] * 2 * rank)).reshape(2, rank)

    def padded(tensor, before, after):
        return F.pad(tensor, np.stack([before, after], 1)[::-1].ravel().tolist())

    if case["op"] != "ConvTranspose":
        if "auto_pad" in attributes:
            total = (wanted - 1) * strides + (np.array(weight.shape[2:]) - 1) * dilations + 1 - x.shape[2:]
            before, after = total // 2, total - total // 2
        y = getattr(F, f"conv{rank}d")(padded(x, before, after), weight, **common)
    else:
        y = getattr(F, f"conv_transpose{rank}d")(x, weight, **common)
        if "auto_pad" in attributes:
            before = np.maximum(np.array(y.shape[2:]) + attributes.get("output_padding", 0) - wanted, 0) // 2
        y = padded(y, -before, wanted + before - y.shape[2:])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def test_the_cases_are_all_there():
    assert len(CASES) == 25


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.also_on_opencl(every=7)
def test_hard_node(case):
    s = Sketch(case["opset"])
    x = s.normal(*case["input_shape"])
    if case["op"] == "Resize":
        constants = [
            [],
            np.array(case.get("scales", []), float),
            *([case["sizes"]] if "sizes" in case else []),
        ]
    else:
        shape, groups = case["weight_shape"], case["attrs"].get("group", 1)
        channels = shape[0] if case["op"] == "Conv" else shape[1] * groups
        constants = [s.normal(*shape), *([s.normal(channels)] if case["bias"] else [])]
    model = s.model(s.node(case["op"], s.input(*x.shape), *constants, **case["attrs"]))
    if case["expect"] == "error":
        with pytest.raises(upfold.Error, match=r"output_padding|groups"):
            upfold.load(model)
        return

    got = upfold.load(model)(x)
    assert list(got.shape) == case["expected_shape"]
    exact_x = torch.from_numpy(x).double()
    if case["op"] == "Resize":
        expected = RESIZES[case["id"]](exact_x, case["expected_shape"][2:])
    else:
        weight, *bias = (torch.from_numpy(values).double() for values in constants)
        expected = convolved(case, exact_x, weight, bias[0] if bias else None)
    assert_close(got, expected.numpy())
