from unittest import mock

import pytest

from upfold.frontends.onnx.operators import OPERATORS


@pytest.fixture
def lacking_operators():
    """Mixed models need operators that upfold lacks. Of those that keep a tensor's shape, it has all."""
    with mock.patch.dict(OPERATORS):
        for name in ("Sin", "Cos", "LpNormalization"):
            del OPERATORS[name]
        yield
