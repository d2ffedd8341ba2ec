"""Random nodes of every geometry behind a convolution, in the stand-in and in ONNX Runtime."""

import random
from unittest import mock

import numpy as np
import onnxruntime
from onnx_sketch import Sketch

import upfold

CHANNELS = 4
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def resize(s, x, sizes, r):
    s.opset = r.choice([9, 10, 11, 13, 19, 19, 19])
    usual = [2, 2, 3, 4, 7, 0.5, 0.25, 1.5, 0.75, 1.125, 1, 1.3, 0.7, 1 / 3, 10 / 3, 1.01, r.uniform(0.3, 3)]
    scales = [
        1,
        r.choice([1] * 9 + [2]),
        *r.choice([[r.choice(usual)] * len(sizes), r.choices(usual, k=len(sizes))]),
    ]
    given = {"mode": r.choice(["nearest", "linear"])}
    if s.opset < 11:
        return s.node("Resize" if s.opset == 10 else "Upsample", x, np.float32(scales), **given)
    given["coordinate_transformation_mode"] = r.choice([*COORDINATES, "tf_half_pixel_for_nn"])
    given["nearest_mode"] = r.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    wanted = [1, CHANNELS, *(r.choice([2 * n, 3 * n, n, 1, r.randint(1, 3 * n)]) for n in sizes)]
    if s.opset == 19 and r.random() < 0.3:
        given["axes"], scales, wanted = list(range(2, len(scales))), scales[2:], wanted[2:]
        if r.random() < 0.3:
            given["keep_aspect_ratio_policy"] = r.choice(["not_larger", "not_smaller"])
    empty = np.float32([]) if s.opset == 11 else ""
    return s.node("Resize", x, empty, *r.choice([[np.float32(scales)], [empty, wanted]]), **given)


def window(sizes, r):
    kernel = [r.randint(1, 4) for _ in sizes]
    given = {"kernel_shape": kernel, "strides": [r.choice([1, 2, 2, 3, 4, 6]) for _ in sizes]}
    if r.random() < 0.3:
        given["dilations"] = [r.randint(1, 3) for _ in sizes]
    if r.random() < 0.6:
        return {**given, "auto_pad": r.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
    return {**given, "pads": [r.randrange(k) for k in kernel * 2]}


def convolution(s, x, sizes, r):
    given = window(sizes, r)
    return s.conv(x, CHANNELS, CHANNELS, given["kernel_shape"], r.choice([1, CHANNELS]), **given)


def transposed(s, x, sizes, r):
    given = window(sizes, r)
    if r.random() < 0.4:
        given["output_padding"] = [r.randrange(stride) for stride in given["strides"]]
    if r.random() < 0.3:
        given["output_shape"] = [
            max(n * k + r.randint(-3, 3), 1) for n, k in zip(sizes, given["strides"], strict=True)
        ]
    return s.conv(x, CHANNELS, CHANNELS, given["kernel_shape"], r.choice([1, CHANNELS]), True, **given)


def pool(s, x, sizes, r):
    given = {**window(sizes, r), "ceil_mode": r.randrange(2)}
    s.opset = 19 if "dilations" in given else r.choice([11, 19, 22])
    if r.random() < 0.4:
        return s.node("MaxPool", x, **given)
    return s.node("AveragePool", x, count_include_pad=r.randrange(2), **given)


def pad(s, x, sizes, r):
    amounts = [n for _ in "ab" for n in (0, 0, *(r.choice([0, 1, 2, 5, -1, -2]) for _ in sizes))]
    return s.node("Pad", x, amounts, mode=r.choice(["constant", "edge", "reflect", "wrap"]))


def clip(s, x, sizes, r):
    s.opset = r.choice([10, 11, 13])
    bounds = {
        name: r.choice([-1.0, 0.0, 6.0, np.inf, -np.inf]) for name in ("min", "max") if r.random() < 0.6
    }
    x = s.node("Div", x, np.float32([1, 0, 1, 0]).reshape(-1, *[1] * len(sizes)))  # some are infinite
    if s.opset == 10:
        return s.node("Clip", x, **bounds)
    return s.node("Clip", x, bounds.get("min", ""), bounds.get("max", ""))


KINDS = [resize, convolution, transposed, pool, pad, clip]


def outcome(kind, model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = kind(model, options, enable_fallback=0)
        return session, session.run(None, feed)[0]
    except Warning:
        raise
    except Exception as error:
        return None, type(error)


def compare(kind, seed):
    """Returns whether upfold ran the node."""
    r, s = random.Random(seed), Sketch(seed=seed)
    rank = r.choice([1, 2, 2, 2, 3])
    sizes = [r.choice([r.randint(1, 8), *[r.randint(8, (3000, 200, 16)[rank - 1])] * 3]) for _ in range(rank)]
    x = s.input(1, CHANNELS, *r.choice([sizes, "dhw"[:rank]]))
    model = s.model(kind(s, s.conv(x, CHANNELS, CHANNELS, [1] * rank), sizes, r))
    feed = {x: s.normal(1, CHANNELS, *sizes)}
    _, expected = outcome(onnxruntime.InferenceSession, model, feed)
    with mock.patch("upfold.frontends.onnx.mixed.partition.seconds_saved", return_value=1e9):
        session, got = outcome(upfold.InferenceSession, model, feed)
    if isinstance(expected, type) or isinstance(got, type):
        assert got is expected
        return False
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=2e-5, strict=True)
    return "ONNX Runtime" not in session.explain(feed)
