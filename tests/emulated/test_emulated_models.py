"""Real models on the emulated processor, against the host."""

import numpy as np

import upfold


def test_model(host_model):
    path, x, on_host = host_model
    upfold.set_num_threads(2)
    y = upfold.load(path, fallback=False)(x)
    assert len(np.unique(on_host)) > 5
    # The tolerance is that of the same detector against ONNX Runtime. 8-bit results are the same bits.
    np.testing.assert_allclose(y, on_host, rtol=0, atol=2e-3 if y.dtype == np.float32 else 0, strict=True)
