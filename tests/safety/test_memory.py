"""Nothing piles up over many calls or many models."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from processes import run_python
from small_networks import encoder_decoder, page

import upfold

RESIDENT = """
import random, numpy as np, upfold
from small_networks import encoder_decoder
def growth(call, count):
    '''In MiB, from the end of the first third of the calls. The least size in a stretch has no spares.'''
    sizes = []
    for _ in range(count):
        call()
        sizes.append(int(open("/proc/self/statm").read().split()[1]) / 256)
    return min(sizes[-count // 10 :]) - max(sizes[: count // 3])
pixels, pick = np.ones(3 * 200 * 200, "f"), random.Random(0).randrange
def any_page():
    height, width = pick(30, 200, 2), pick(30, 200, 2)
    return pixels[: 3 * height * width].reshape(1, 3, height, width)
"""


def test_ten_thousand_calls_over_changing_sizes():
    program = "model = upfold.load(encoder_decoder(8))\nprint(growth(lambda: model(any_page()), 10_000))"
    assert float(run_python(RESIDENT + program, UPFOLD_NUM_THREADS="1")) < 8


def test_two_hundred_loads_and_drops():
    program = "x, file = any_page(), encoder_decoder(64)\nprint(growth(lambda: upfold.load(file)(x), 200))"
    assert float(run_python(RESIDENT + program, UPFOLD_NUM_THREADS="1")) < 8


def streamed(model):
    stream = model.stream(axis=3)
    stream.push(page(8, 32))
    stream.flush()


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(page(8, 32)),
        lambda model: model.map_tiles(page(8, 32), tile=16, progress=False),
        lambda model: pickle.dumps(model),
        streamed,
    ],
    ids=["run", "tiled", "pickled", "streamed"],
)
def test_a_dropped_model_frees_its_weights_at_once(use):
    """The collector of cycles does not know how large arrays are, and may wait for hundreds of models."""
    file = encoder_decoder(128)
    use(upfold.load(file))
    gc.disable()
    tracemalloc.start()
    try:
        use(upfold.load(file))
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        kept = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
        assert kept == 0
        assert tracemalloc.get_traced_memory()[0] < len(file) / 2
    finally:
        tracemalloc.stop()
        gc.enable()
