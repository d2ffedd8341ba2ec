import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest
from mixed_models import WIDTH, block, branching, picture, sandwich
from onnx import TensorProto
from onnx_sketch import Sketch, assert_close, run_onnxruntime

import upfold
from upfold.runtime.handover.host import HostPart
from upfold.support.errors import OutOfMemory

pytestmark = pytest.mark.usefixtures("lacking_operators")


def check(model, source, *arrays):
    results = model(*arrays)
    for got, expected in zip(
        results if isinstance(results, tuple) else [results], run_onnxruntime(source, *arrays), strict=True
    ):
        assert_close(got, expected)


@pytest.fixture
def only_in_parts():
    """A part that fails must not hide behind a run of the whole in ONNX Runtime."""
    with mock.patch("upfold.runtime.handover.program.MixedProgram.whole_part", None):
        yield


@pytest.mark.usefixtures("only_in_parts")
@pytest.mark.also_on_opencl(every=1)
def test_regions_between_foreign_nodes():
    model = upfold.load(sandwich())
    for x in (picture(), picture(57, 33, batch=2)):
        check(model, sandwich(), x)


@pytest.mark.usefixtures("only_in_parts")
@pytest.mark.parametrize("flag", [True, False])
def test_control_flow(flag):
    check(upfold.load(branching()), branching(), picture(), np.array(flag))


@pytest.mark.usefixtures("only_in_parts")
def test_a_region_computes_with_its_sizes():
    s = Sketch()
    x = s.node("Sin", s.input("n", WIDTH, "h", "w"))
    rows = s.node("Reshape", block(s, x), [0, WIDTH, -1])
    source = s.model(block(s, s.node("Reshape", rows, s.node("Shape", x))))
    model = upfold.load(source)
    for x in (picture(), picture(57, 33, batch=2)):
        check(model, source, x)
        assert model.explain({"x0": x}).count("upfold, ") == 1


def test_a_node_that_needs_to_know_two_inputs_sizes_is_left():
    """Only the whole model shows that the resize doubles. At other ratios ONNX Runtime has its own way."""
    s = Sketch()
    small = block(s, s.input(1, WIDTH, "h", "w"))
    large = s.node("Resize", small, "", np.float32([1, 1, 2, 2]))
    later = s.node("Add", small, s.node("Sin", s.node("ReduceMax", large, keepdims=0)))
    source = s.model(block(s, s.node("Resize", later, "", "", s.node("Shape", large))))
    session = upfold.InferenceSession(source)
    assert_close(session.run(None, {"x0": picture()})[0], run_onnxruntime(source, picture())[0])
    assert "Resize with positions that may be near a tie" in session.explain({"x0": picture()})


def test_running_out_of_memory_is_no_refusal():
    with (
        mock.patch("upfold.frontends.onnx.mixed.survey.Survey._add_input", side_effect=OutOfMemory("full")),
        pytest.raises(OutOfMemory, match="full"),
    ):
        upfold.load(sandwich())


@pytest.mark.usefixtures("only_in_parts")
def test_weights_in_another_file(tmp_path):
    path = tmp_path / "módel.onnx"
    onnx.save(
        onnx.load_from_string(sandwich()), path, save_as_external_data=True, size_threshold=0, location="w"
    )
    check(upfold.load(path), sandwich(), picture())
    with pytest.raises(upfold.Error, match="load the model from its path"):
        upfold.load(path.read_bytes())


def test_explain_gives_places_and_shares():
    text = upfold.load(sandwich()).explain({"x0": (1, WIDTH, 40, 48)})
    assert re.findall(r"^(.*), (.*) of the arithmetic:", text, re.MULTILINE) == [
        *[("ONNX Runtime", "0.0%"), ("upfold", "50.0%")] * 2,
        ("ONNX Runtime", "0.0%"),
    ]
    assert "LpNormalization on ONNX Runtime -> (1, 96, 40, 48)" in text
    assert text.endswith("upfold runs 100.0% of the arithmetic.")


def test_profile_covers_both_runtimes():
    steps = upfold.load(sandwich()).profile({"x0": picture()}, repeats=1)
    assert {step.where.split()[0] for step, _ in steps} == {"cpu", "ONNX"}


def test_a_region_that_saves_too_little_is_not_taken():
    sketch = Sketch()
    source = sketch.model(sketch.node("Sin", sketch.conv(sketch.input(1, 4, 8, 8), 4, 4)))
    model = upfold.load(source)
    assert model.explain({"x0": (1, 4, 8, 8)}).endswith("upfold runs 0.0% of the arithmetic.")
    check(model, source, np.ones((1, 4, 8, 8), np.float32))


def test_attention_between_convolutions_does_not_end_a_region():
    s = Sketch()
    x = s.input(1, WIDTH, 48, 48)
    y = block(s, s.node("Sin", x))
    rows = s.node("Reshape", y, [WIDTH, -1])
    scores = s.node("MatMul", s.node("Transpose", rows), rows)
    source = s.model(block(s, s.node("Add", y, s.node("ReduceMean", scores, keepdims=0))))
    model = upfold.load(source)
    check(model, source, picture(48))
    assert model.explain({x: picture(48)}).count("upfold, ") == 1


def test_tiny_inputs_stop_being_handed_over():
    model = upfold.load(sandwich())
    with mock.patch.object(HostPart, "run", autospec=True, side_effect=HostPart.run) as run:
        for x, parts in ((picture(2, 2), 3 + 1), (picture(2, 2), 1), (picture(), 3)):
            run.reset_mock()
            check(model, sandwich(), x)
            assert run.call_count == parts


def test_refusals_list_the_operators():
    with pytest.raises(upfold.Error, match=r"does not support: Sin; LpNormalization; Cos$"):
        upfold.load(sandwich(), fallback=False)
    with (
        mock.patch("upfold.api.loading.find_spec", return_value=None),
        pytest.raises(upfold.Error, match=r"Sin; LpNormalization; Cos.*onnxruntime extra"),
    ):
        upfold.load(sandwich())


@pytest.mark.parametrize("opener", [upfold.load, upfold.InferenceSession])
def test_a_wrong_setting_is_not_hidden_by_the_fallback(opener, monkeypatch):
    monkeypatch.setenv("UPFOLD_ISA", "abacus")
    with pytest.raises(upfold.Error, match="abacus"):
        opener(sandwich())


def test_a_model_for_opencl_does_not_end_up_on_the_cpu():
    sketch = Sketch()
    with pytest.raises(upfold.Error, match="No part of it is worth running on opencl"):
        upfold.load(sketch.model(sketch.node("Sin", sketch.input(4))), device="opencl")


def test_an_operator_that_nobody_has():
    sketch = Sketch()
    with pytest.raises(upfold.Error, match=r"does not support: Wobble.*ONNX Runtime refuses"):
        upfold.load(sketch.model(sketch.node("Wobble", block(sketch, sketch.input(1, WIDTH, 48, 48)))))


def test_inputs_of_other_types_and_their_errors():
    sketch = Sketch()
    rows = sketch.node("Gather", np.eye(3), sketch.input("n", kind=TensorProto.INT64))
    model = upfold.load(sketch.model(sketch.node("LpNormalization", rows)))
    assert [(info.shape, info.dtype) for info in model.inputs] == [(("n",), np.int64)]
    assert model([2, 0]).tolist() == [[0, 0, 1], [1, 0, 0]]
    for wrong, message in (
        ([0.5], "must be an array of int64"),
        ([[1]], r"shape \(n\)"),
        ([7], "out of data bounds"),
    ):
        with pytest.raises(upfold.Error, match=message):
            model(wrong)


def test_a_cut_needs_no_more_than_its_own_nodes():
    source = sandwich()
    got = upfold.load(source, outputs=["t3"])(picture())
    assert_close(got, run_onnxruntime(source, picture())[1])


def test_pickles_and_threads():
    model = pickle.loads(pickle.dumps(upfold.load(sandwich())))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda height: check(model, sandwich(), picture(height)), range(40, 48)))


def test_streams_and_tiles_are_refused_with_the_node():
    model = upfold.load(sandwich())
    for attempt in (model.stream, lambda: model.map_tiles(picture())):
        with pytest.raises(upfold.Error, match=r"ONNX Runtime runs node .*\(Sin\)"):
            attempt()
