"""Programs whose threads and locks are gevent's."""

import pytest
from processes import run_python

PATCH = "from gevent import monkey; monkey.patch_all()"
ORDERS = {"patched first": f"{PATCH}; import upfold", "imported first": f"import upfold; {PATCH}"}
PROGRAM = """
import sys, gevent, gevent.pool, numpy as np
from small_networks import encoder_decoder, page
device = sys.argv[1]
shared, model = upfold.Conv(np.ones((8, 8, 1, 1), "f"), device=device), upfold.load(encoder_decoder())
def work(side):
    x = np.ones((1, 8, 100 + side, 100), "f")
    y = upfold.conv(x, np.ones((8, 8, side, 1), "f"), device=device)
    tiled = model.map_tiles(page(32, 32), tile=16, progress=False)
    whole = model(page(32, 32))
    return np.allclose(y, 8 * side) and (shared(x) == 8).all() and np.allclose(tiled, whole, atol=1e-5)
# Threads and greenlets compile at the same time.
threads = gevent.spawn(gevent.get_hub().threadpool.map, work, range(1, 5))
print(all(gevent.pool.Group().map(work, range(5, 7))) and all(threads.get()))
"""


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("order", ORDERS)
def test_compiling_from_its_thread_pool_and_from_greenlets(tmp_path, order, device):
    program = ORDERS[order] + PROGRAM
    assert run_python(program, device, UPFOLD_CACHE_DIR=str(tmp_path), timeout=120) == "True\n"
