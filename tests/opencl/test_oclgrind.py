"""A sample of kernels under Oclgrind, which reports every access out of bounds and every race."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "support" / "oclgrind_samples.py"
# The stand-in for tensor cores takes local memory of its own.
OCLGRIND = ["oclgrind", "--data-races", "--uniform-writes", "--local-mem-size", "65536"]

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") or os.environ.get("CI")), reason="needs Oclgrind"
)


def run(name, log):
    command = [*OCLGRIND, "--log", log, sys.executable, SAMPLES, name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Oclgrind" in result.stdout, result.stderr
    return log.read_text()


@pytest.mark.parametrize(
    "name", ["layers", "graph", "views", "signals", "positions", "random_graphs", "integers", "tensor_cores"]
)
def test_no_fault(name, tmp_path):
    assert run(name, tmp_path / "log") == ""


def test_a_missing_barrier_is_noticed(tmp_path):
    assert "data race" in run("without_barriers", tmp_path / "log")
