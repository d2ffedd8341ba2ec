"""ONNX's own node tests. `python onnx_cases.py` writes the list of the numeric ones that upfold refuses."""

import copy
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import upfold

REFUSED_LIST = Path(__file__).with_name("onnx_refused_cases.txt")
REFUSED = frozenset(REFUSED_LIST.read_text().split())
# Their results are random, or depend on a locale that may not be installed.
UNREPEATABLE = ("test_bernoulli", "test_training_dropout", "test_strnorm")
# The first expect the logarithm of a sum such as 1 + 3e-8, which their own nodes round to 1. The others
# expect the rounding errors of NumPy's FFT, 2e-7 where the exact result is 0.
_IMPOSSIBLE = re.compile(
    "test_logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?$|test_dft_inverse(_opset19)?$"
)
_OUT_OF_SCOPE = re.compile("Loop|Scan|Optional.*|Sequence.*|.*(To|From)Sequence")


@cache
def _collected():
    """The collector only works once in a process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        return collect_testcases(None)


def all_cases():
    """But for those whose expected values cannot be met."""
    return [c for c in _collected() if not c.name.startswith(UNREPEATABLE) and not _IMPOSSIBLE.match(c.name)]


def numeric_cases():
    """All on tensors of numbers, without training, sequences, strings, optionals and loops."""

    def is_numeric(case):
        graph = case.model.graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        return (
            types.isdisjoint({TensorProto.UNDEFINED, TensorProto.STRING})
            and "training" not in case.name
            and not any(
                "training" in node.domain or _OUT_OF_SCOPE.fullmatch(node.op_type) for node in graph.node
            )
        )

    return list(filter(is_numeric, _collected()))


def as_value(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def with_constants(case, varying):
    """The model, in which all but the first `varying` inputs are constants."""
    model = copy.deepcopy(case.model)
    for info, values in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[varying:]:
        model.graph.initializer.append(numpy_helper.from_array(as_value(values), info.name))
    del model.graph.input[varying:]
    return model


def run_natively(case):
    """The results for each of its sets of data, from the model as it is given."""
    model = upfold.load(case.model.SerializeToString(), fallback=False)
    results = (model(*map(as_value, inputs)) for inputs, _ in case.data_sets)
    return [result if isinstance(result, tuple) else (result,) for result in results]


def is_refused(case):
    try:
        run_natively(case)
    except upfold.Error:
        return True
    return False


if __name__ == "__main__":
    REFUSED_LIST.write_text("".join(sorted(f"{case.name}\n" for case in numeric_cases() if is_refused(case))))
