"""ONNX's own node tests. `python onnx_cases.py` writes the list of those that upfold runs by itself."""

import copy
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import upfold

NATIVE_LIST = Path(__file__).with_name("onnx_native_cases.txt")
NATIVE = frozenset(NATIVE_LIST.read_text().split())
# Their results are random, or depend on a locale that may not be installed.
UNREPEATABLE = ("test_bernoulli", "test_training_dropout", "test_strnorm")
# They expect log(1 + 3e-8) of a float32 sum, which only the operator that is not expanded can give.
_IMPOSSIBLE = re.compile("test_logsoftmax_small_log_probability_float32.*_expanded")


@cache
def all_cases():
    """The collector only works once in a process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        cases = collect_testcases(None)
    return [c for c in cases if not c.name.startswith(UNREPEATABLE) and not _IMPOSSIBLE.match(c.name)]


def as_value(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def with_constants(case, varying):
    """The model, in which all but the first `varying` inputs are constants, and those inputs' values."""
    model, inputs = copy.deepcopy(case.model), list(map(as_value, case.data_sets[0][0]))
    for info, values in zip(model.graph.input[varying:], inputs[varying:], strict=True):
        if isinstance(values, np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(values, info.name))
    return model.SerializeToString(), inputs[:varying]


def load_natively(case):
    """The cases give weights and settings at run time. If need be, all inputs but the first are constants."""
    try:
        data, inputs = with_constants(case, len(case.model.graph.input))
        return upfold.load(data, fallback=False), inputs
    except upfold.Error:
        data, inputs = with_constants(case, 1)
        return upfold.load(data, fallback=False), inputs


def runs_natively(case):
    try:
        load_natively(case)
    except upfold.Error:
        return False
    return True


if __name__ == "__main__":
    NATIVE_LIST.write_text("".join(sorted(f"{case.name}\n" for case in all_cases() if runs_natively(case))))
