"""Every way in passes `precision` on to the kernels, which here are emulated on any processor."""

import json
import pickle
import sys
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from bfloat16_emulation import using_bfloat16
from onnx_sketch import Sketch
from problems import LAYERS, TOLERANCES, Problem

import upfold
from upfold.backends.cpu import Program
from upfold.backends.cpu.lowering.methods import candidates
from upfold.cli import main

X = np.random.default_rng(0).standard_normal((1, 64, 40, 40), np.float32)
LAYER_PROBLEMS = {
    "conv": Problem("conv", (1, 64, 20, 20), (64, 64, 1, 1)),
    "conv_transpose": Problem("conv_transpose", (1, 64, 20, 20), (64, 64, 2, 2), {"stride": 2}),
    "depthwise_conv": Problem("depthwise_conv", (1, 16, 9, 9), (16, 1, 3, 3)),
    "upsample": Problem("upsample", (1, 4, 5, 5), geometry={"scale": 2, "mode": "linear"}),
}


@pytest.fixture(autouse=True)
def emulated():
    with using_bfloat16("as on x86"):
        yield


def network(kind="plain"):
    s = Sketch()
    x = s.input(1, 64, "h", "w")
    if kind == "staged":
        x = s.node(
            "Compress", x, s.node("Greater", s.node("ReduceMax", x, [0, 1, 2], keepdims=0), 0.0), axis=3
        )
    y = s.conv(s.node("Relu", s.conv(x, 64, 256, (3, 3), pads=[1] * 4)), 256, 64)
    return s.model(y, s.node("Det", y)) if kind == "mixed" else s.model(y)


def assert_rounded(y):
    exact = upfold.load(network())(X)
    assert y.dtype == np.float32
    assert 1e-3 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 1e-2


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_functions(name):
    problem = LAYER_PROBLEMS[name]
    results = {precision: problem.call_function(precision=precision) for precision in TOLERANCES}
    for precision, y in results.items():
        problem.check(y, precision=precision)
        layer = pickle.loads(pickle.dumps(problem.layer(precision=precision)))
        np.testing.assert_array_equal(layer(problem.x), y)
    assert np.array_equal(results["float32"], results["bfloat16"]) != name.startswith("conv")
    with pytest.raises(upfold.Error, match="precision must be 'float32' or 'tfloat32' or 'bfloat16', got 16"):
        problem.layer(precision=16)


def test_tfloat32_takes_larger_transforms():
    problem, points = Problem("conv", (1, 1024, 24, 24), (16, 1024, 3, 3), {"padding": 1}), {}

    def largest(geometry, size, target, exact):
        best = [method for method in candidates(geometry, size, target) if method.name == "winograd"][-1]
        points[target.precision] = best.passes[0].points
        return best

    for precision in ("float32", "tfloat32"):
        with mock.patch("upfold.backends.cpu.Program", partial(Program, choose=largest)):
            problem.check(problem.layer(precision=precision)(problem.x), precision=precision)
    assert points["tfloat32"] > points["float32"]


@pytest.mark.parametrize("kind", ["plain", "staged", "mixed"])
def test_models_and_their_pickles(kind):
    model = upfold.load(network(kind), precision="bfloat16")
    assert type(model).__name__.lower().count(kind) == (kind != "plain")
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_rounded(next(iter(each.run({"x0": X}).values())))


def test_streams_and_tiles():
    model = upfold.load(network(), precision="bfloat16")
    assert_rounded(model.map_tiles(X, tile=20))
    stream = model.stream(axis=3)
    assert_rounded(np.concatenate([*map(stream.push, np.split(X, 2, 3)), stream.flush()], 3))


def test_sessions():
    assert_rounded(upfold.InferenceSession(network(), precision="bfloat16").run(None, {"x0": X})[0])
    for refuse in (
        upfold.patch_onnxruntime,
        lambda precision: upfold.InferenceSession(b"", precision=precision),
    ):
        with pytest.raises(upfold.Error, match="precision must be"):
            refuse(precision="half")


def test_sessions_take_pointwise_layers_only_where_bfloat16_gains():
    s = Sketch()
    model = s.model(s.conv(s.input(1, 256, 40, 40), 256, 256))
    for able, precision in product((False, True), ("float32", "bfloat16")):
        with mock.patch("upfold.backends.cpu.multiplies_bfloat16", return_value=able):
            session = upfold.InferenceSession(model, precision=precision)
        assert session.is_accelerated == (able and precision == "bfloat16")


def test_commands(tmp_path, monkeypatch, capsys):
    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["upfold", command, "--precision", "bfloat16", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.onnx").write_bytes(network())
    np.save("x", X)
    run("run", "net.onnx", "x.npy", "-o", "y.npy")
    assert_rounded(np.load("y.npy"))
    assert "of bf16" in run("explain", "net.onnx", "--shape", "1x64x40x40")
    assert "of bf16" in str(
        json.loads(run("bench", "net.onnx", "--shape", "1x64x40x40", "--json", "--repeats", "1"))
    )

    (tmp_path / "program.py").write_text(
        "import numpy, onnxruntime\n"
        "numpy.save('z', onnxruntime.InferenceSession('net.onnx').run(None, {'x0': numpy.load('x.npy')})[0])"
    )
    # `exec` replaces all of these.
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)
    monkeypatch.setattr("upfold.integrations.onnxruntime.session._Patch.precision", "float32")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    run("exec", "program.py")
    assert_rounded(np.load("z.npy"))
