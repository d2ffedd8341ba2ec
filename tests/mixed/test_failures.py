"""A planned refusal says why. Any other error is raised, or in a session warned of."""

import logging
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from mixed_models import WIDTH, block, picture, sandwich
from onnx import helper
from onnx_sketch import Sketch, assert_close

import upfold
from upfold.runtime.handover.host import HostError

pytestmark = pytest.mark.usefixtures("lacking_operators")

FEED = {"x0": picture()}
FAULTS = [
    ("upfold.frontends.onnx.mixed.program.make_program", upfold.Error),
    ("upfold.frontends.onnx.mixed.program.optimize", KeyError),
    ("upfold.backends.cpu.Program.run", upfold.Error),
    ("upfold.backends.cpu.Program.run", MemoryError),
    ("upfold.runtime.handover.host.HostSession.run", HostError),
]


@pytest.mark.parametrize(("place", "kind"), FAULTS)
def test_load_raises(place, kind):
    with mock.patch(place, side_effect=kind("a fault")), pytest.raises(kind, match="a fault"):
        upfold.load(sandwich()).run(FEED)


def test_a_fault_of_a_back_end_is_no_reason_to_hand_over():
    s = Sketch()
    with (
        mock.patch("upfold.api.model.make_program", side_effect=upfold.Error("a fault")),
        pytest.raises(upfold.Error, match=r"^a fault$"),
    ):
        upfold.load(s.model(block(s, s.input(1, WIDTH, 40, 48))))


@pytest.mark.parametrize(("place", "kind"), FAULTS)
def test_a_session_warns_once(place, kind):
    with (
        mock.patch(place, side_effect=kind("a fault")),
        pytest.warns(upfold.FallbackWarning, match="a fault") as caught,
    ):
        session = upfold.InferenceSession(sandwich())
        results = [session.run(None, FEED)[0] for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    for result in results:
        assert_close(result, onnxruntime.InferenceSession(sandwich()).run(None, FEED)[0])
    assert "a fault" in session.explain(FEED)


def test_a_calls_own_error_costs_the_session_nothing():
    s = Sketch()
    y = s.node("Gather", block(s, s.input(1, WIDTH, 40, 48)), s.input(1, kind=onnx.TensorProto.INT64))
    session = upfold.InferenceSession(s.model(y))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {**FEED, "x1": np.array([5])})
    assert session.is_accelerated


@pytest.mark.parametrize("opener", [upfold.load, upfold.InferenceSession])
def test_refusals_are_explained_and_logged(opener, caplog):
    caplog.set_level(logging.INFO, "upfold.onnxruntime")
    model, tiny = opener(sandwich()), {"x0": picture(2, 2)}
    model.run(tiny) if opener is upfold.load else model.run(None, tiny)
    for feed, reason in ((FEED, "upfold does not run LpNormalization"), (tiny, "the inputs are too small")):
        assert f"because {reason}" in model.explain(feed)
        assert f"because {reason}" in caplog.text


@pytest.mark.parametrize(
    ("op_type", "others"),
    [("DFT", []), ("STFT", [2, "", 2]), ("ReverseSequence", [[1]]), ("GridSample", ["x0"])],
)
def test_too_few_axes_do_not_abort_the_process(op_type, others):
    s = Sketch(opset=20)
    s.inputs.append(helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, None))
    model = upfold.load(s.model(s.node(op_type, "x0", *others)))
    with pytest.raises(upfold.Error, match=f"{op_type} gets two axes"):
        model(np.float32(1))
