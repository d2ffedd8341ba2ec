"""Converters for the Fourier transforms and their windows."""

from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {}
