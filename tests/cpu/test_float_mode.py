"""The floating-point mode of the caller and of the workers."""

import numpy as np
import pytest
from instruction_sets import INSTRUCTION_SETS, using

import upfold


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_thread_flushes_float32_subnormals_and_keeps_those_of_float16(name):
    upfold.set_num_threads(3)
    shape = (1, 200, 200, 4)
    singles, halves = np.full(shape, 1e-39, np.float32), np.full(shape, 2.0**-23, np.float16)
    with using(name):
        layer = upfold.Conv(np.full((4, 4, 1, 1), 64, np.float32), layout="channels_last")
        assert not layer(singles).view(np.uint32).any()
        assert (layer(halves) == 2.0**-15).all()
    assert (singles * np.float32(64) > 0).all()
