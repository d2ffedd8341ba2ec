"""Files that ask for too much are refused quickly, with ONNX Runtime at hand too."""

import os
import threading

import numpy as np
import pytest
from mixed_models import picture, sandwich
from onnx_hostile import calling
from onnx_sketch import Sketch, assert_close, run_onnxruntime
from processes import run_python

import upfold
from upfold.frontends import source
from upfold.support import limits

pytestmark = pytest.mark.usefixtures("lacking_operators")

ONE_THREAD = {"UPFOLD_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def test_small_files_that_ask_for_much(tmp_path):
    with (tmp_path / "hollow.onnx").open("wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)
    program = """
        import sys, onnx_hostile, upfold
        paths = [("hollow", sys.argv[1], "2,147,483,649 bytes"), ("endless", "/dev/zero", "is a device")]
        for name, source, words in [*onnx_hostile.refused_files(), *paths]:
            try:
                upfold.load(source)
                print(name, "was loaded")
            except upfold.Error as error:
                if words not in str(error):
                    print(name, error)
        for data in onnx_hostile.loadable_files():
            upfold.load(data)
    """
    assert run_python(program, tmp_path / "hollow.onnx", memory=2 << 30, cpu_seconds=40, **ONE_THREAD) == ""


def test_thousands_of_nodes():
    program = """
        import numpy as np, onnx_hostile, upfold
        model = upfold.load(onnx_hostile.long_chain(4000), fallback=False)
        print(*model(np.arange(8, dtype="f").reshape(1, 2, 2, 2)).flat)
    """
    assert run_python(program, memory=2 << 30, cpu_seconds=40, **ONE_THREAD) == "0 1 2 3 4 5 6 7\n"


def test_large_states_of_zeros_are_within_the_limits():
    sketch = Sketch()
    x = sketch.input(1, 32, 1440, 2560)
    for _ in range(2):
        state = sketch.node("ConstantOfShape", [1, 32, 1440, 2560])
        x = sketch.conv(sketch.node("Concat", sketch.node("Add", x, state), state, axis=1), 64, 32)
    assert upfold.load(sketch.model(x), fallback=False).outputs[0].dtype == np.float32


def test_a_wrong_guess_of_an_input_s_rank_is_no_fault_of_the_file():
    sketch = Sketch()
    x = sketch.input()
    sketch.inputs[0].type.tensor_type.ClearField("shape")
    joined = sketch.node("Reshape", sketch.node("Concat", x, x, axis=4), [1, 3, 4, 4])
    model, x = sketch.model(sketch.conv(joined, 3, 2)), sketch.normal(1, 1, 3, 4, 2)
    assert_close(upfold.load(model)(x), run_onnxruntime(model, x)[0])


def test_functions_within_the_limits_run():
    assert upfold.load(calling(5, calls=3))(np.float32([1, -2])).tolist() == [-1, 2]


@pytest.fixture
def pipe(tmp_path):
    """Gives the path of a pipe that holds these bytes."""

    def holding(data):
        os.mkfifo(path := tmp_path / "pipe")
        threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
        return path

    return holding


@pytest.mark.parametrize("opener", [upfold.load, upfold.InferenceSession])
def test_a_model_from_a_pipe(pipe, opener):
    sketch = Sketch()
    model = opener(pipe(sketch.model(sketch.node("Neg", sketch.input(2)))))
    assert [info.name for info in (model.inputs if opener is upfold.load else model.get_inputs())] == ["x0"]


@pytest.mark.parametrize("in_pipe", [False, True])
def test_bytes_and_pipes_are_held_to_the_size_of_a_file(pipe, in_pipe, monkeypatch):
    monkeypatch.setattr(source, "MOST_FILE_BYTES", 100)
    with pytest.raises(limits.OverLimit, match=r"bytes.* limit .* 100"):
        upfold.load(pipe(bytes(101)) if in_pipe else bytes(101))


def test_the_session_leaves_a_model_past_a_limit_to_onnxruntime(monkeypatch):
    monkeypatch.setattr(limits, "MOST_CONSTANT_BYTES", 1000)
    with pytest.raises(limits.OverLimit, match="bytes of constants"):
        upfold.load(sandwich())
    session = upfold.InferenceSession(sandwich())
    assert not session.is_accelerated
    assert_close(session.run(None, {"x0": picture()})[0], run_onnxruntime(sandwich(), picture())[0])


def test_a_sample_that_fits_no_memory():
    with pytest.raises(upfold.Error, match="does not fit in memory"):
        upfold.load(sandwich()).explain({"x0": (2**40, 96, 2**20, 2**20)})
