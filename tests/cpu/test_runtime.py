"""The disk cache, the thread pool, and plans at changing sizes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import upfold
from upfold import reference
from upfold.backends.object_cache import ObjectCache
from upfold.backends.progress import compile_progress

PROGRAM = """
import numpy as np, upfold
from upfold.backends.progress import compile_progress
compiled = []
with compile_progress(lambda done, total: compiled.append(done)):
    y = upfold.conv(np.ones((1, 8, 64, 64), "f"), np.ones((8, 8, 1, 1), "f"))
assert (y == 8).all()
print(bool(compiled))
"""
FORKING = """
import os, threading, numpy as np, upfold
upfold.set_num_threads(3)
layer, x = upfold.Conv(np.ones((32, 32, 3, 3), "f"), method="direct"), np.ones((1, 32, 80, 80), "f")
layer(x)
def keep_busy():
    while True:
        layer(x)
threading.Thread(target=keep_busy, daemon=True).start()
for size in range(40, 46):
    if (child := os.fork()) == 0:
        os._exit(0 if (layer(x) == 288).all() and (layer(x[:, :, :size]) == 288).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(program, **environment):
    command = [sys.executable, "-c", program]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_second_process_compiles_nothing_and_damage_is_repaired(tmp_path):
    compiles = [run(PROGRAM, UPFOLD_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    for path in (tmp_path / "cpu").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    compiles += [run(PROGRAM, UPFOLD_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert compiles == ["True", "False", "True", "False"]


@pytest.mark.parametrize("opened", ["", "cpu"])
def test_code_is_not_read_from_where_others_can_write(tmp_path, monkeypatch, opened):
    monkeypatch.setenv("UPFOLD_CACHE_DIR", str(tmp_path))
    ObjectCache().write("key", b"code")
    assert ObjectCache().read("key") == b"code"
    (tmp_path / opened).chmod(0o777)
    assert ObjectCache().read("key") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(
    ("owner", "group", "mode", "used"),
    [(0, 0, 0o775, True), (0, 77, 0o1777, True), (0, 77, 0o775, False), (77, 0, 0o755, False)],
)
def test_code_is_not_read_below_a_folder_of_others(tmp_path, monkeypatch, owner, group, mode, used):
    monkeypatch.setenv("UPFOLD_CACHE_DIR", str(tmp_path))
    ObjectCache().write("key", b"code")
    os.chown(tmp_path, owner, group)
    tmp_path.chmod(mode)
    assert ObjectCache().read("key") == (b"code" if used else None)


def test_the_oldest_code_goes_when_the_cache_is_full(tmp_path):
    (tmp_path / "cpu").mkdir(mode=0o700)
    old = [tmp_path / "cpu" / name for name in ("notes", f"upfold_{0:032x}", f"upfold_{1:032x}")]
    for age, path in enumerate(old):
        path.touch()
        os.truncate(path, 100 << 20)
        os.utime(path, (age, age))
    assert [run(PROGRAM, UPFOLD_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["True", "False"]
    assert [path.exists() for path in old] == [True, False, True]


def test_fork_while_another_thread_runs():
    assert run(FORKING) == ""


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("UPFOLD_ISA", "vax")
    with pytest.raises(upfold.Error, match="UPFOLD_ISA is 'vax'"):
        upfold.Upsample(2)


def test_many_threads_share_one_layer_at_many_sizes():
    random = np.random.default_rng(0)
    weight = random.standard_normal((16, 24, 4, 4), np.float32)
    layer = pickle.loads(pickle.dumps(upfold.ConvTranspose(weight, stride=2, padding=1, method="direct")))
    inputs = [random.standard_normal((1, 16, 30 + i, 70 - i), np.float32) for i in range(12)]
    expected = [reference.conv_transpose(x, weight, stride=2, padding=1) for x in inputs]
    upfold.set_num_threads(3)
    with ThreadPoolExecutor(6) as pool:
        for y, exact in zip(pool.map(layer, inputs * 10), expected * 10, strict=True):
            assert np.linalg.norm(y - exact) <= 1e-5 * np.linalg.norm(exact)


def test_large_sizes_share_their_kernels():
    layer = upfold.Conv(np.ones((16, 16, 3, 3), np.float32), padding=1)
    layer(np.ones((1, 16, 130, 130), np.float32))
    compiled = []
    with compile_progress(lambda done, total: compiled.append(done)):
        for size in range(131, 230, 17):
            np.testing.assert_allclose(
                layer(np.ones((1, 16, size, 360 - size), np.float32))[0, :, 5, 5], 144, 1e-5
            )
    assert not compiled


def test_subnormals_are_flushed_only_inside_kernels():
    tiny = np.full((1, 1, 4, 4), 1e-39, np.float32)
    assert not upfold.conv(tiny, np.full((1, 1, 1, 1), 1e10, np.float32)).any()
    assert (tiny * np.float32(1e10) > 0).all()
