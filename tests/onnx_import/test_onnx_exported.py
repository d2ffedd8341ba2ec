"""What PyTorch's exporter writes for sizes that are worked out from other sizes."""

import io
import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx_sketch import Sketch, assert_close
from torch.nn.functional import interpolate, max_pool2d, pad

import upfold


def fixed_size(x):
    return interpolate(x, size=(7, 11), mode="bilinear")


def pyramid(x):
    return x + interpolate(max_pool2d(x, 2), size=x.shape[2:], mode="bilinear")


def recomputed_scale(x):
    return interpolate(x, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True)


def padded_skip(x):
    up = interpolate(max_pool2d(x, 4), scale_factor=4.0)
    rows, columns = x.size(2) - up.size(2), x.size(3) - up.size(3)
    return torch.cat([x, pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])], 1)


def twice(x):
    return pyramid(recomputed_scale(x))


class Network(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = torch.nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("function", [fixed_size, pyramid, recomputed_scale, padded_skip, twice])
def test_free_sizes(function, opset):
    torch.manual_seed(0)
    network, file = Network(function).eval(), io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(network, torch.zeros(1, 3, 8, 8), file, dynamo=False, opset_version=opset, **names)
    model = upfold.load(file.getvalue())
    for runner, shape in [
        (model, (1, 3, 8, 12)),
        (model, (2, 3, 11, 9)),
        (model, (0, 3, 8, 12)),
        (pickle.loads(pickle.dumps(model)), (1, 3, 10, 9)),
    ]:
        x = torch.randn(shape)
        expected = network(x).detach().numpy()
        assert_close(runner(x.numpy()), expected)
        assert str(expected.shape) in runner.explain({"x": shape})
    assert model.profile({"x": np.ones((1, 3, 8, 12), np.float32)}, 1)


def test_only_what_is_unsupported_is_listed():
    s = Sketch()
    x = s.node("Det", s.input("n", 2, "h", "w", 3, 3))
    sizes = s.node("Concat", s.node("Slice", s.node("Shape", x), [0], [2]), [4, 4], axis=0)
    y = s.node("Resize", s.node("Resize", x, "", "", sizes), "", "", sizes, mode="area")
    y = s.node("Div", y, s.node("Cast", s.node("Mod", s.node("Size", x), 5), to=TensorProto.FLOAT))
    y = s.node("Multinomial", y)
    with pytest.raises(upfold.Error) as refusal:
        upfold.load(s.model(y))
    assert str(refusal.value).endswith(": Det; Resize with mode='area'; Multinomial")
