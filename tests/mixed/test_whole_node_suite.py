"""Whatever is handed over, the answer is right on all of ONNX's node tests that ONNX Runtime passes.

This says nothing of what upfold can run by itself: onnx_import/test_onnx_node_suite.py does.
"""

import numpy as np
import onnxruntime
import pytest
from onnx_cases import all_cases, as_value

import upfold

CASES = all_cases()
SHARES = 16


def assert_same(got, expected, case):
    if isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, case)
    elif expected is None:
        assert got is None
    else:
        assert got.shape == expected.shape
        if expected.dtype.kind == "f":
            assert got.dtype == expected.dtype
            np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(got, expected)


def through_session(kind, model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return kind(model, options, ["CPUExecutionProvider"]).run(None, feed)


def passes(case, run):
    names = [value.name for value in case.model.graph.input]
    try:
        for inputs, outputs in case.data_sets:
            feed = dict(zip(names, map(as_value, inputs), strict=True))
            assert_same(run(case.model.SerializeToString(), feed), list(map(as_value, outputs)), case)
    except Exception as error:
        return f"{case.name}: {type(error).__name__}: {error}"
    return True


@pytest.mark.parametrize("share", range(SHARES))
def test_handing_over_keeps_the_answers(share):
    cases = [
        case
        for case in CASES[share::SHARES]
        if passes(case, lambda *given: through_session(onnxruntime.InferenceSession, *given)) is True
    ]
    assert len(cases) > len(CASES) / SHARES / 3
    ways = (
        lambda model, feed: list(upfold.load(model).run(feed).values()),
        lambda *given: through_session(upfold.InferenceSession, *given),
    )
    failures = [result for case in cases for run in ways if (result := passes(case, run)) is not True]
    assert not failures, "\n".join(failures)
