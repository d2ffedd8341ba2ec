"""Each setting is obeyed, or the session or the call is left to ONNX Runtime."""

import os
import sys
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from mixed_models import WIDTH, block, picture, sandwich
from onnx_sketch import Sketch, assert_close
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import upfold
from upfold.backends.cpu.execution.threads import get_pool
from upfold.runtime.handover.region import Region

pytestmark = pytest.mark.usefixtures("lacking_operators")

Original = onnxruntime.InferenceSession
FEED = {"x0": picture()}


def options_with(entries=(), **settings):
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


def test_terminate_ends_a_native_run(monkeypatch):
    monkeypatch.setattr("upfold.backends.cpu.slices._SLICE_CYCLES", 100_000)
    s, options, pool = Sketch(), onnxruntime.RunOptions(), get_pool()
    execute = mock.Mock(side_effect=pool.execute)
    monkeypatch.setattr(pool, "execute", execute)
    session = upfold.InferenceSession(s.model(block(s, block(s, s.input(1, WIDTH, "h", "w")))))
    expected = session.run(None, FEED, options)[0]
    assert execute.call_count > 2
    execute.reset_mock()
    real, execute.side_effect = (
        execute.side_effect,
        lambda given: setattr(options, "terminate", True) or real(given),
    )
    with pytest.raises(Fail, match="terminate"):
        session.run(None, FEED, options)
    assert execute.call_count == 1
    np.testing.assert_array_equal(session.run(None, FEED)[0], expected)


def test_free_dimension_overrides():
    options = options_with(log_severity_level=4)
    options.add_free_dimension_override_by_name("h", 40)
    session = upfold.InferenceSession(sandwich(), options)
    assert "upfold runs 100.0%" in session.explain(FEED)
    assert_close(session.run(None, FEED)[0], Original(sandwich(), options).run(None, FEED)[0])
    with pytest.raises(InvalidArgument, match="invalid dimensions"):
        session.run(None, {"x0": picture(41)})


def test_without_the_arena_no_tensors_are_kept():
    def kept(arena):
        session = upfold.InferenceSession(sandwich(), options_with(enable_cpu_mem_arena=arena))
        session.run(None, {"x0": picture(200, 200)})
        tracemalloc.start()
        session.run(None, {"x0": picture(200, 200, batch=3)})
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    assert kept(True) - kept(False) > 2 * picture(200, 200, batch=3).nbytes


def test_onnxruntimes_parts_get_the_options():
    options = options_with(
        {"session.disable_prepacking": "1"}, enable_cpu_mem_arena=False, enable_mem_pattern=False
    )
    with mock.patch("upfold.runtime.handover.host.InferenceSession", side_effect=Original) as made:
        assert upfold.InferenceSession(sandwich(), options).is_accelerated
    given = made.call_args.args[1]
    assert given.get_session_config_entry("session.disable_prepacking") == "1"
    assert not given.enable_cpu_mem_arena and not given.enable_mem_pattern
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.force_spinning_stop")


@pytest.mark.parametrize(
    "key", ["session.intra_op_thread_affinities", "optimization.enable_gelu_approximation"]
)
def test_entries_that_concern_the_whole(key):
    session = upfold.InferenceSession(sandwich(), options_with({key: "1"}, intra_op_num_threads=2))
    assert not session.is_accelerated
    assert key in session.explain(FEED)


def test_a_call_that_shrinks_the_arena_is_the_originals():
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with mock.patch.object(Region, "run") as run:
        assert upfold.InferenceSession(sandwich()).run(None, FEED, options)[0].shape == picture().shape
    assert not run.called


@pytest.mark.parametrize(
    "how", [None, "add_external_initializers", "add_external_initializers_from_files_in_memory"]
)
def test_external_weights_in_the_options(how, tmp_path):
    path, options = tmp_path / "m.onnx", options_with()
    onnx.save(onnx.load_from_string(sandwich()), path, save_as_external_data=True, location="m.data")
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((WIDTH, WIDTH, 3, 3), np.float32))
    zeros = np.zeros((tmp_path / "m.data").stat().st_size, np.uint8)
    if how:
        getattr(options, how)(*([["m.data"], [zeros], [zeros.size]] if "files" in how else [["c0"], [value]]))
    session = upfold.InferenceSession(path, options)
    assert session.is_accelerated == (how is None)
    assert_close(session.run(None, FEED)[1], Original(path, options).run(None, FEED)[1])


def noisy(**seed):
    s = Sketch()
    x = s.input(1, WIDTH, "h", "w")
    first = s.node("RandomNormalLike", x, **seed)
    second = s.node("RandomNormalLike", y := block(s, s.node("Add", x, first)), **seed)
    return s.model(first, second, block(s, s.node("Add", y, second)))


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_noise_is_the_originals_at_any_size(seed):
    onnxruntime.set_seed(7)
    session, original = upfold.InferenceSession(noisy(**seed)), Original(noisy(**seed))
    assert session.is_accelerated == (not seed)
    for x in (picture(), picture(2, 2), picture(2, 2), picture()):
        for pair in zip(session.run(None, {"x0": x}), original.run(None, {"x0": x}), strict=True):
            assert_close(*pair)


def test_a_loaded_model_does_not_repeat_its_noise():
    model = upfold.load(noisy(seed=3.0))
    firsts = [model(x)[0].flat[0] for x in (picture(), picture(2, 2), picture(2, 2), picture())]
    assert len(set(firsts)) == len(firsts)


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
@pytest.mark.parametrize("op_type", ["LpNormalization", "Einsum"])
def test_threads_do_not_multiply(op_type):
    s = Sketch()
    x = s.input(1, WIDTH, "h", 48)
    for _ in range(8):
        x = block(s, x)
        x = (
            s.node(op_type, x, np.eye(48), equation="...w,wv->...v")
            if op_type == "Einsum"
            else s.node(op_type, x)
        )
    before = len(os.listdir("/proc/self/task"))
    session = upfold.InferenceSession(s.model(x), options_with(intra_op_num_threads=4))
    session.run(None, FEED)
    assert len(os.listdir("/proc/self/task")) - before <= 3 * 4
    assert session.explain(FEED).count("upfold, ") == 8


def test_a_subclass_may_use_any_names():
    class Mine(upfold.InferenceSession):
        def __init__(self, model):
            self._mixed = self._accelerator = "mine"
            super().__init__(model)
            self._inputs = self._prepare = self._suits = "mine"

        def get_inputs(self):
            return []

    session = Mine(sandwich())
    assert_close(session.run(None, FEED)[0], Original(sandwich()).run(None, FEED)[0])
    assert session.is_accelerated
    assert session._mixed == session._accelerator == "mine"
    added = vars(upfold.InferenceSession(sandwich())).keys() - vars(Original(sandwich())).keys()
    assert all(name.startswith("_InferenceSession__") for name in added)
