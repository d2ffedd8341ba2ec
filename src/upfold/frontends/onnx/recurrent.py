"""Converters for LSTM, GRU and RNN."""

from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {}
