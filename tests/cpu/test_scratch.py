"""Tasks stay inside their scratch and the arena, whatever size their executable was made for."""

import random
from dataclasses import replace

import numpy as np
import pytest
from forcing import forcing_boxes, forcing_method
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx_sketch import Sketch, assert_matches_onnxruntime
from problems import Problem, problems
from watched_plan import WatchedPlan

import upfold
from upfold.backends.cpu import compiler, program
from upfold.backends.cpu.plan import Plan


@pytest.fixture(params=[0, 1 << 62], ids=["bound for near sizes", "bound for all sizes"])
def watched(request, monkeypatch):
    monkeypatch.setattr(program, "Plan", WatchedPlan)
    monkeypatch.setattr(compiler, "_AMPLE_SCRATCH", request.param)


@pytest.fixture
def plans(monkeypatch):
    made = []
    monkeypatch.setattr(program, "Plan", lambda *arguments: made.append(Plan(*arguments)) or made[-1])
    return made


@pytest.mark.usefixtures("watched")
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    problem=problems(dtypes=["float32", "float32", "uint8"]),
    method=st.sampled_from(["winograd", "cook-toom", "stacked winograd", "depthwise", "planar"]),
    seed=st.integers(0, 1000),
)
def test_layer_in_random_boxes(problem, method, seed):
    with forcing_method(method, seed), forcing_boxes(seed):
        problem.check(problem.layer()(problem.x))


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize("seed", range(6))
def test_nested_stages_at_other_sizes(seed):
    s, pick = Sketch(seed=seed), random.Random(seed).choice
    channels, dilation = pick([5, 8, 19]), pick([1, 2, 5])
    x = s.conv(s.input("n", 3, "h", "w"), 3, channels, (3, 3), strides=[pick([1, 2])] * 2, pads=[1] * 4)
    wide = s.conv(x, channels, channels, (3, 3), dilations=[dilation] * 2, pads=[dilation] * 4)
    x = s.node("Concat", wide, s.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), axis=1)
    x = s.node("Resize", s.conv(x, 2 * channels, 8), "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    model = s.model(s.conv(x, 8, pick([1, 8]), (4, 4), 1, True, strides=[2, 2], pads=[1] * 4))
    height, width = pick([1, 6, 24]), pick([1, 9, 30])
    sizes = [(1, height, width), (3, 3 * height, 3 * width), (2, -(-height // 3), 2 * width + 1)]
    sizes.insert(1, (2, 2 * height, 2 * width - 1))
    upfold.set_num_threads(pick([1, 3, 16]))
    with forcing_boxes(seed):
        assert_matches_onnxruntime(model, *([(n, 3, h, w)] for n, h, w in sizes))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("depthwise_conv", (1, 32, 12, 12), (32, 1, 3, 3), {"dilation": 300, "padding": 300}),
        Problem("conv", (2, 32, 12, 12), (32, 32, 3, 3), {"stride": 20000, "padding": 1}),
        Problem("conv", (2, 128, 64, 64), (16, 128, 32, 32), {"stride": 32}),
        Problem("conv", (1, 256, 65, 65), (64, 256, 3, 3), {"dilation": 36, "padding": 36}),
    ],
)
def test_long_reach_takes_little_scratch(problem, plans):
    upfold.set_num_threads(2)
    for layout in ("channels_first", "channels_last"):
        laid_out = replace(problem, layout=layout)
        laid_out.check(laid_out.layer()(laid_out.x))
        assert plans[-1].scratch_bytes < 160 << 20


def test_wide_halo_is_not_copied_for_every_few_pixels(plans):
    problem = Problem("conv", (1, 512, 8000), (16, 512, 2), {"dilation": 4096, "padding": [(4096, 0)]})
    upfold.set_num_threads(2)
    problem.check(problem.layer(method="direct")(problem.x))
    (step,) = plans[0].linked.executable.steps
    assert np.prod(step.cut.boxes) <= 8
