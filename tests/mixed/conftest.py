from unittest import mock

import pytest

from upfold.frontends.onnx.operators import OPERATORS


@pytest.fixture
def lacking_operators():
    """Mixed models need operators that upfold lacks. It has all that keep a shape, or take products."""
    with mock.patch.dict(OPERATORS):
        for name in ("Sin", "Cos", "LpNormalization", "Einsum", "LSTM"):
            del OPERATORS[name]
        yield
