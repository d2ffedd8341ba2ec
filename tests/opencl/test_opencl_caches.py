"""What is kept on disk for OpenCL."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from onnx import parser
from opencl_samples import X, new_queue, swapping_layer
from processes import run_python
from pyopencl import array as device_array
from small_models import HEADER

import upfold
from upfold.backends.gpu import tuned
from upfold.backends.gpu.drivers.opencl import binaries
from upfold.backends.gpu.drivers.opencl.devices import find_device, target_of
from upfold.backends.gpu.lowering.convolution import candidates
from upfold.backends.object_cache import ObjectCache, clear_objects


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UPFOLD_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def target():
    return target_of(find_device(0))


def explained():
    return swapping_layer().explain(X.shape)


def test_pyopencl_s_caches_and_build_options_are_not_used(folder):
    program = """
        import os, sys, numpy as np, upfold
        from opencl_samples import *

        # As on a driver that keeps no cache of its own.
        import pyopencl.characterize
        pyopencl.characterize.has_src_build_cache = lambda device: False
        find_device(0)
        os.environ["XDG_CACHE_HOME"] = sys.argv[1]
        print(np.array_equal(swapping_layer()(X), Y))
    """
    assert run_python(program, folder, PYOPENCL_BUILD_OPTIONS="-Dindex=nonsense+") == "True\n"
    assert not list(folder.glob("py*"))


def test_binaries_are_kept_for_a_driver_without_a_cache(folder):
    def is_built_from_source():
        with (
            mock.patch.object(binaries, "has_src_build_cache", lambda device: None),
            mock.patch.object(binaries, "build_program", wraps=binaries.build_program) as built,
        ):
            y = upfold.upsample(device_array.to_device(new_queue(), X), 1, device="opencl")
        np.testing.assert_array_equal(y.get(), X)
        return isinstance(built.call_args.args[2], str)

    assert is_built_from_source() and not is_built_from_source()
    (path,) = folder.glob("*/upfold_*")
    path.write_bytes(path.read_bytes()[:-9])
    assert is_built_from_source() and not is_built_from_source()
    ObjectCache().write(path.name, b"whole, but not for this driver")
    assert is_built_from_source()
    path.parent.chmod(0o777)
    assert is_built_from_source()
    assert clear_objects() == 1


def test_a_stored_method_is_taken_and_a_bad_file_is_passed_over(target):
    with mock.patch.object(tuned, "candidates", wraps=candidates) as asked:
        explained()
    (problem,) = asked.call_args.args
    best, other, *_ = candidates(problem)
    tuned.store(replace(target, name="another driver"), {problem.signature: other.name})
    assert tuned.best_methods()(problem).name == best.name
    path = tuned.store(target, {problem.signature: other.name})
    assert tuned.best_methods()(problem).name == other.name

    stale = [json.dumps({problem.signature: name}).encode() for name in ("no such tiling", ["x"], None)]
    for contents in (b"", path.read_bytes()[:-5], b"\xff\0", b"[[1, 2]]", b"3", b"[" * 100_000, *stale):
        path.write_bytes(contents)
        assert tuned.best_methods()(problem).name == best.name
        assert json.loads(tuned.store(target, {"a": "b"}).read_bytes())["a"] == "b"


def test_a_model_reads_the_file_once(target):
    path = tuned.store(target, {})
    text = f"""{HEADER} g (float[1, 1, 9] x) => (float[1, 1, 7] y) <float[1, 1, 2] k = {{1, 2}}>
    {{ a = Conv(x, k) b = Relu(a) y = Conv(b, k) }}"""
    with mock.patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as read:
        model = upfold.load(parser.parse_model(text).SerializeToString(), device="opencl")
        assert model.explain({"x": (1, 1, 9)}).count("depthwise") == 2
    assert read.call_args_list.count(mock.call(path)) == 1


def test_only_the_newest_entries_and_files_are_kept(target, folder):
    for number in range(tuned._MOST_FILES + 3):
        os.utime(tuned.store(replace(target, name=str(number)), {}), (number, number))
    (folder / "opencl" / "notes.json").write_text("the user's own")
    tuned.store(target, {str(number): "old" for number in range(tuned._MOST_ENTRIES)})
    stored = json.loads(tuned.store(target, {"0": "new", "more": "new"}).read_bytes())
    assert len(stored) == tuned._MOST_ENTRIES and stored["0"] == stored["more"] == "new"
    assert len(list((folder / "opencl").iterdir())) == tuned._MOST_FILES + 1


def test_a_folder_that_cannot_be_written_fails_only_the_storing(target, folder):
    usual = explained()
    (folder / "opencl").write_text("not a folder")
    assert explained() == usual
    with pytest.raises(upfold.Error, match=r"cannot be stored.*UPFOLD_CACHE_DIR"):
        tuned.store(target, {"a": "b"})
