"""Converters for the operators that read at computed positions."""

from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {}
