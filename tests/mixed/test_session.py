import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from mixed_models import picture, sandwich
from onnx_sketch import Sketch, assert_close

import upfold
from upfold.runtime.handover.region import Region

pytestmark = pytest.mark.usefixtures("lacking_operators")

Original = onnxruntime.InferenceSession
FEED = {"x0": picture()}


@pytest.fixture
def regions():
    with mock.patch.object(Region, "run", autospec=True, side_effect=Region.run) as run:
        yield run


def assert_all_close(results, expected):
    for pair in zip(results, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("given", [bytes, str, lambda path: path], ids=["bytes", "str", "path"])
@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"], [("CPUExecutionProvider", {})]])
def test_runs_regions_and_describes_itself_as_the_original(given, providers, tmp_path, regions):
    model = onnx.load_from_string(sandwich())
    model.metadata_props.add(key="character", value="é")
    onnx.save(model, path := tmp_path / "model.onnx")
    source = path.read_bytes() if given is bytes else given(path)
    session, original = (
        upfold.InferenceSession(source, providers=providers),
        Original(source, providers=providers),
    )
    assert_all_close(session.run(None, FEED), original.run(None, FEED))
    assert regions.call_count == 2
    assert isinstance(session, Original)
    assert session.get_providers() == original.get_providers()
    assert session.get_modelmeta().custom_metadata_map == {"character": "é"}
    assert list(map(str, session.get_inputs() + session.get_outputs())) == list(
        map(str, original.get_inputs() + original.get_outputs())
    )


def test_outputs_come_as_named():
    names = ["t3", "t9", "t3"]
    assert_all_close(
        upfold.InferenceSession(sandwich()).run(names, FEED), Original(sandwich()).run(names, FEED)
    )


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (["nothing"], FEED),
        (None, {}),
        (None, {"x0": picture().astype(float)}),
        (None, {"x0": picture()[:, :3]}),
        (None, {**FEED, "y": picture()}),
    ],
)
def test_errors_are_the_originals(names, feed):
    with pytest.raises(Exception, match=r"\w") as expected:
        Original(sandwich()).run(names, feed)
    with pytest.raises(expected.type):
        upfold.InferenceSession(sandwich()).run(names, feed)


def test_thread_count_is_honoured_for_the_session_alone(regions):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    upfold.set_num_threads(1)
    with mock.patch("upfold.runtime.devices.cpu.Program", wraps=upfold.backends.cpu.Program) as program:
        session = upfold.InferenceSession(sandwich(), options)
    assert {call.args[2] for call in program.call_args_list} == {3}
    assert_all_close(session.run(None, FEED), Original(sandwich()).run(None, FEED))
    assert (regions.call_count, upfold.get_num_threads()) == (2, 1)


def test_weights_given_in_the_options_are_used():
    options, weight = onnxruntime.SessionOptions(), np.full((96, 96, 3, 3), 0.01, np.float32)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(weight)
    # At higher levels ONNX Runtime itself ignores a convolution's replaced weight.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_initializer("c0", value)
    got = upfold.InferenceSession(sandwich(), options).run(None, FEED)
    assert_all_close(got, Original(sandwich(), options).run(None, FEED))
    assert not np.allclose(got[1], Original(sandwich()).run(None, FEED)[1])


def test_io_binding_and_lists_go_to_the_original(regions):
    session, expected = upfold.InferenceSession(sandwich()), Original(sandwich()).run(None, FEED)
    binding = session.io_binding()
    binding.bind_cpu_input("x0", FEED["x0"])
    for output in session.get_outputs():
        binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    assert_all_close(binding.copy_outputs_to_cpu(), expected)
    assert_all_close(session.run(None, {"x0": FEED["x0"].tolist()}), expected)
    assert not regions.called


def test_another_provider_is_left_alone():
    with mock.patch.object(Original, "get_providers", return_value=["CUDAExecutionProvider"]):
        assert not upfold.InferenceSession(sandwich()).is_accelerated


def test_a_model_without_convolutions_is_left_alone():
    sketch = Sketch()
    session = upfold.InferenceSession(sketch.model(sketch.node("Neg", sketch.input(2))))
    assert not session.is_accelerated
    assert session.run(None, {"x0": np.ones(2, np.float32)})[0].tolist() == [-1, -1]


def test_patching(monkeypatch):
    before = Original(sandwich())
    monkeypatch.setattr(onnxruntime, "InferenceSession", Original)  # to be put back afterwards
    upfold.patch_onnxruntime()
    after = onnxruntime.InferenceSession(sandwich())
    assert after.is_accelerated
    assert all(isinstance(session, onnxruntime.InferenceSession) for session in (before, after))


PROGRAM = """
import atexit, pickle, sys
from onnxruntime import InferenceSession
import neighbour
print(__name__, InferenceSession.__module__.split(".")[0], sys.argv[1:])
class Own: ...
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
if "fail" in sys.argv:
    open("missing")
sys.exit(3)
"""


def run_exec(folder, *arguments):
    (folder / "program.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    command = [sys.executable, "-m", "upfold", "exec", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_exec_passes_arguments_and_status(tmp_path, how):
    done = run_exec(tmp_path, *how, "-m", "x", "--help")
    assert (done.returncode, done.stdout) == (3, "__main__ upfold ['-m', 'x', '--help']\nOwn\n")


def test_exec_leaves_the_programs_errors_to_it(tmp_path):
    assert "Traceback" in run_exec(tmp_path, "program.py", "fail").stderr


@pytest.mark.parametrize("how", [["absent.py"], ["-m", "absent"]])
def test_exec_names_what_is_missing(tmp_path, how):
    (line,) = run_exec(tmp_path, *how).stderr.splitlines()
    assert "absent" in line
