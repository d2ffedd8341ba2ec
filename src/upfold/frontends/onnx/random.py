"""Converters for the operators that draw random numbers."""

from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {}
