"""The thread pool, and plans at changing sizes."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import upfold
from upfold import reference
from upfold.backends.progress import compile_progress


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
