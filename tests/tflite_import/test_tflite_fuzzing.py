"""A short seeded run of the fuzzer. UPFOLD_FUZZ_TFLITE=START:STOP runs other mutants, or more."""

import os
from ast import literal_eval
from pathlib import Path

import pytest
from processes import run_python
from tflite_samples import SAMPLE_COUNT, operator_names, sample, sample_name
from tflite_sketch import STEPS_IN_16_BITS

from upfold.frontends.tflite.operators import OPERATORS

# LiteRT's reference kernels lack the first, and leave the last channel out of the second's window.
_NO_REFERENCE = {"Convolution2DTransposeBias", "LOCAL_RESPONSE_NORMALIZATION"}


def test_the_samples_hold_every_operator():
    assert {name for n in range(SAMPLE_COUNT) for name in operator_names(sample(n))} == OPERATORS.keys()


@pytest.mark.also_on_opencl(every=7)
@pytest.mark.parametrize("number", range(SAMPLE_COUNT), ids=sample_name)
def test_a_sample_gives_what_litert_gives(number):
    s = sample(number)
    kernels = "BUILTIN_REF" if _NO_REFERENCE.isdisjoint(operator_names(s)) else "AUTO"
    s.check(STEPS_IN_16_BITS if "int16" in sample_name(number) else 1, kernels)


def test_a_mutant_is_refused_or_gives_what_litert_gives():
    start, stop = map(int, os.environ.get("UPFOLD_FUZZ_TFLITE", f"0:{2 * SAMPLE_COUNT}").split(":"))
    program = """
        import sys
        sys.path.append(sys.argv[1])
        from tflite_fuzz import fuzz
        fuzz(range(int(sys.argv[2]), int(sys.argv[3])))
    """
    printed = run_python(
        program,
        Path(__file__).parent,
        start,
        stop,
        memory=4 << 30,
        timeout=None,
        UPFOLD_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )
    *faults, summary = (line for line in printed.splitlines() if not line.startswith("trying"))
    assert not faults, "\n".join(faults)
    outcomes = literal_eval(summary)
    assert min(outcomes["agreed"], outcomes["refused"]) > (stop - start) // 5
