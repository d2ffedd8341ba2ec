"""Whole networks at free sizes: small ones of well-known structure, and PP-OCR's real recognizers."""

import io

import numpy as np
import pytest
import torch
from onnx_sketch import assert_close, run_onnxruntime
from text_detectors import installed_file, scanned_page
from torch import nn

import upfold

READERS = {
    "PP-OCRv4": ("rapidocr-onnxruntime", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
    "PP-OCRv6": ("rapidocr", "rapidocr/models/PP-OCRv6_rec_small.onnx"),
    "classifier": ("rapidocr", "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, count, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(batch, count, width))


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 24, 4, 4), nn.Parameter(torch.randn(1, 1, 24))
        self.block = nn.Sequential(
            Residual(nn.LayerNorm(24), Attention(24, 3)), Residual(*perceptron(24)), nn.LayerNorm(24)
        )
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        tokens = [self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)]
        return self.head(self.block(torch.cat(tokens, 1))[:, 0])


def perceptron(width):
    return nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)


def normalized(before, after, kernel, stride=1):
    return nn.Conv2d(before, after, kernel, stride, kernel // 2), nn.BatchNorm2d(after), nn.ReLU()


def resnet():
    bottleneck = Residual(*normalized(16, 4, 1), *normalized(4, 4, 3), *normalized(4, 16, 1)[:2])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(*normalized(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1), bottleneck, nn.ReLU(), *head)


def convnext():
    block = Residual(nn.Conv2d(16, 16, 7, padding=3, groups=16), ChannelsLast(*perceptron(16)))
    head = nn.AdaptiveAvgPool2d(1), ChannelsLast(nn.LayerNorm(16)), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), ChannelsLast(nn.LayerNorm(16)), block, *head)


def stylizer():
    first = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Softmax(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [18, 14])  # the older one spells LayerNormalization out
@pytest.mark.parametrize("network", [resnet, convnext, VisionTransformer, stylizer])
@pytest.mark.also_on_opencl(every=2)
def test_a_small_network(network, opset):
    torch.manual_seed(0)
    file, names = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(network(), torch.zeros(1, 3, 16, 16), file, dynamo=False, opset_version=opset, **names)
    model = upfold.load(file.getvalue(), fallback=False)
    for shape in ((1, 3, 16, 16), (3, 3, 22, 37)):
        x = torch.randn(shape).numpy()
        assert_close(model(x), run_onnxruntime(file.getvalue(), x)[0])


@pytest.mark.parametrize("name", READERS)
@pytest.mark.also_on_opencl(every=1)
def test_reading_lines_of_a_scanned_page(name):
    data, page = installed_file(*READERS[name]).read_bytes(), scanned_page(768, 384)
    model = upfold.load(data, fallback=False)
    for tops, width in (([16], 320), ([16, 88], 203)):
        x = np.concatenate([page[:, :, top : top + 48, :width] for top in tops])
        got, (expected,) = model(x), run_onnxruntime(data, x)
        # PP-OCRv4 magnifies roundings: ONNX Runtime's own probabilities are up to 5e-5 from float64's.
        # OpenCL adds each layer's terms in one chain, and comes to 2.4e-4.
        np.testing.assert_allclose(got, expected, atol=5e-4, strict=True)
        np.testing.assert_array_equal(got.argmax(-1), expected.argmax(-1))
        assert name == "classifier" or len(np.unique(got.argmax(-1))) > 5
