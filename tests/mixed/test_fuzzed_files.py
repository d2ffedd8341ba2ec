"""Damaged models are refused or run rightly. UPFOLD_TEST_MUTANTS sets how many are tried."""

import json
import os

from onnx_fuzzing import SEEDS
from onnx_seeds import operators_of
from processes import run_python

from upfold.frontends.onnx.operators import OPERATORS

COUNT = int(os.environ.get("UPFOLD_TEST_MUTANTS", "900"))


def test_the_seeds_hold_every_operator():
    assert operators_of(SEEDS) >= set(OPERATORS)


def test_mutants():
    program = f"import onnx_fuzzing; onnx_fuzzing.main(0, {COUNT})"
    threads = {"UPFOLD_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    *faults, summary = run_python(program, memory=4 << 30, timeout=300 + COUNT, **threads).splitlines()
    assert not faults
    outcomes = json.loads(summary)
    assert outcomes["refused"] > COUNT / 3 and outcomes["compared"] > COUNT / 6
