import os
import tempfile
from contextlib import nullcontext
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import upfold

# An example may have to compile kernels, so its time says nothing.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, print_blob=True)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--on-opencl", action="store_true", help="run layers and models on OpenCL by default")


def pytest_configure(config):
    # Workers and subprocesses inherit the folder, so each kernel is compiled once for the whole run.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="upfold-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["UPFOLD_CACHE_DIR"] = cache.name


@pytest.fixture(autouse=True)
def restore_thread_count():
    threads = upfold.get_num_threads()
    yield
    upfold.set_num_threads(threads)


@pytest.fixture(autouse=True)
def default_device(request):
    on_opencl = mock.patch("upfold.hardware._opencl_index", lambda device: 0)
    with on_opencl if request.config.getoption("--on-opencl") else nullcontext():
        yield
