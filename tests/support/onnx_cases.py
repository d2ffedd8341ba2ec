"""ONNX's own node tests. Its collector only works once in a process."""

import warnings
from functools import cache

from onnx.backend.test.case.node import collect_testcases


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        return collect_testcases(None)
