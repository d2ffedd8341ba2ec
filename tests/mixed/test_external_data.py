"""Tensors in other files are held to the same rules whoever reads them."""

import os
import pickle

import numpy as np
import onnx
import pytest
from mixed_models import WIDTH, block, picture
from onnx import TensorProto, helper, numpy_helper
from onnx_sketch import Sketch, assert_close, run_onnxruntime

import upfold
from upfold.support.limits import OverLimit

pytestmark = pytest.mark.usefixtures("lacking_operators")

VALUES = np.float32([1, 2, 3, 4])
HOLDERS = ["own weight", "own constant", "weight", "constant", "subgraph", "function", "sparse"]


def model_with(holder, size=4, **entries):
    """It adds an external tensor to its input. ONNX Runtime runs all but upfold's own."""
    tensor = TensorProto(
        name="w", data_type=TensorProto.FLOAT, dims=[size], data_location=TensorProto.EXTERNAL
    )
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    s, constant = Sketch(), helper.make_node("Constant", [], ["w"], value=tensor)
    if holder == "subgraph":
        body = helper.make_graph([constant], "body", [], [helper.make_empty_tensor_value_info("w")])
        s.initializers.append(numpy_helper.from_array(np.array(True), "yes"))
        added = s.node("If", "yes", then_branch=body, else_branch=body)
    else:
        added = s.node("give", domain="own") if holder == "function" else "w"
    s.nodes += [constant] * holder.endswith("constant")
    s.initializers += [tensor] * holder.endswith("weight")
    x = s.input(4)
    model = onnx.load_from_string(s.model(s.node("Add", x if "own" in holder else s.node("Sin", x), added)))
    if holder == "function":
        model.functions.append(helper.make_function("own", "give", [], ["w"], [constant], model.opset_import))
        model.opset_import.add(domain="own", version=1)
    if holder == "sparse":
        indices = numpy_helper.from_array(np.arange(4))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, [4]))
    return model.SerializeToString()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path / "outside", folder / "inside"):
        place.write_bytes(bytes(4) + VALUES.tobytes())
    (folder / "leak").symlink_to("../outside")
    (folder / "up").symlink_to("..")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    return folder


def load(folder, *arguments, **entries):
    (folder / "m.onnx").write_bytes(model_with(*arguments, **entries))
    return upfold.load(folder / "m.onnx")


@pytest.mark.parametrize("holder", HOLDERS)
def test_data_in_the_folder(folder, holder):
    np.testing.assert_array_equal(load(folder, holder, location="inside", offset=4)([0.0] * 4), VALUES)


@pytest.mark.parametrize("holder", HOLDERS)
def test_data_that_is_refused(folder, holder):
    for entries, message in [
        *(
            ({"location": place}, "outside the model's folder")
            for place in ("../outside", "leak", "up/outside")
        ),
        ({"location": folder / "inside"}, "outside the model's folder"),
        *(({"location": place}, "not a regular file") for place in ("pipe", ".", "loop")),
        ({"location": "absent"}, "No such file"),
        ({"location": "a\0b"}, "no file's name"),
        ({"location": "a/" * 10**6}, "no file's name"),
        ({}, "no file's name"),
        ({"location": "inside", "offset": 5}, "cut short"),
        ({"location": "inside", "offset": -1}, "must count bytes"),
        ({"location": "inside", "length": 2**60}, "needs 16 bytes"),
    ]:
        with pytest.raises(upfold.Error, match=message):
            load(folder, holder, **entries)


@pytest.mark.parametrize("holder", HOLDERS[:-1])
def test_data_past_the_limit_is_not_read(folder, holder):
    with (folder / "hollow").open("wb") as file:
        file.truncate(2**38)
    with pytest.raises(OverLimit, match="bytes of constants"):
        load(folder, holder, 2**36, location="hollow")


@pytest.mark.parametrize("holder", ["own weight", "weight", "function"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_hugging_face_cache(tmp_path, holder, shared):
    """Each file is a link into its repository's blobs, which may link on to those of the whole cache."""
    repository = tmp_path / "models--a--b"
    snapshot, blobs = repository / "snapshots/0123/onnx", repository / "blobs"
    for made in (snapshot, blobs, tmp_path / "blobs/ab"):
        made.mkdir(parents=True)
    if shared:
        (blobs / "2").symlink_to("../../blobs/ab/cd")
    (blobs / "1").write_bytes(model_with(holder, location="m.data"))
    (blobs / "2").write_bytes(VALUES.tobytes())
    (snapshot / "m.onnx").symlink_to("../../../blobs/1")
    (snapshot / "m.data").symlink_to("../../../blobs/2")
    np.testing.assert_array_equal(upfold.load(snapshot / "m.onnx")([0.0] * 4), VALUES)


@pytest.mark.parametrize("most_moved", [0, 1 << 29])
def test_data_is_read_at_load(tmp_path, monkeypatch, most_moved):
    monkeypatch.setattr("upfold.frontends.onnx.mixed.checks._MOST_MOVED_BYTES", most_moved)
    s = Sketch()
    x = s.node("MatMul", s.input(1, WIDTH, "h", 48), s.normal(48, 48) / 7)
    source = s.model(s.node("Add", s.node("Sin", block(s, x)), s.normal(WIDTH, 1, 48)))
    onnx.save(
        onnx.load_from_string(source), tmp_path / "m.onnx", save_as_external_data=True, location="m.data"
    )
    model = upfold.load(tmp_path / "m.onnx")
    with (tmp_path / "m.data").open("r+b") as data:
        data.write(bytes(os.path.getsize(data.name)))
    (tmp_path / "m.data").unlink()
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        for x, place in ((picture(), "upfold"), (picture(1), "too small")):
            assert_close(loaded(x), run_onnxruntime(source, x)[0])
            assert place in loaded.explain({"x0": x})
