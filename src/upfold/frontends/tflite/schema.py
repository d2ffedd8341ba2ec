"""The numbers that TFLite's schema gives to types, and to the operators that upfold converts."""

from typing import Any, NamedTuple

import numpy as np

from upfold.support.lazy import importing

TYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 9: "int8"}.items()
}
VERSION = 3
CUSTOM = 32


class Signature(NamedTuple):
    code: int
    most_inputs: int | None
    options_type: int = 0  # none, for an operator that has nothing to read there
    option_count: int = 0  # the fields that upfold knows


SIGNATURES = {
    "ADD": Signature(0, most_inputs=2, options_type=11, option_count=2),
    "AVERAGE_POOL_2D": Signature(1, most_inputs=1, options_type=5, option_count=6),
    "CONCATENATION": Signature(2, most_inputs=None, options_type=10, option_count=2),
    "CONV_2D": Signature(3, most_inputs=3, options_type=1, option_count=7),
    "DEPTHWISE_CONV_2D": Signature(4, most_inputs=3, options_type=2, option_count=7),
    "DEPTH_TO_SPACE": Signature(5, most_inputs=1, options_type=94, option_count=1),
    "DEQUANTIZE": Signature(6, most_inputs=1),
    "FLOOR": Signature(8, most_inputs=1),
    "FULLY_CONNECTED": Signature(9, most_inputs=3, options_type=8, option_count=5),
    "LOGISTIC": Signature(14, most_inputs=1),
    "MAX_POOL_2D": Signature(17, most_inputs=1, options_type=5, option_count=6),
    "MUL": Signature(18, most_inputs=2, options_type=21, option_count=1),
    "RELU": Signature(19, most_inputs=1),
    "RELU_N1_TO_1": Signature(20, most_inputs=1),
    "RELU6": Signature(21, most_inputs=1),
    "RESHAPE": Signature(22, most_inputs=2, options_type=17, option_count=1),
    "RESIZE_BILINEAR": Signature(23, most_inputs=2, options_type=15, option_count=4),
    "SOFTMAX": Signature(25, most_inputs=1, options_type=9, option_count=1),
    "TANH": Signature(28, most_inputs=1),
    "PAD": Signature(34, most_inputs=3),
    "GATHER": Signature(36, most_inputs=2, options_type=23, option_count=2),
    "MEAN": Signature(40, most_inputs=2, options_type=27, option_count=1),
    "SUB": Signature(41, most_inputs=2, options_type=28, option_count=2),
    "DIV": Signature(42, most_inputs=2, options_type=29, option_count=1),
    "SQUEEZE": Signature(43, most_inputs=1, options_type=30, option_count=1),
    "STRIDED_SLICE": Signature(45, most_inputs=4, options_type=32, option_count=6),
    "EXP": Signature(47, most_inputs=1),
    "SPLIT": Signature(49, most_inputs=2, options_type=35, option_count=1),
    "CAST": Signature(53, most_inputs=1),
    "PRELU": Signature(54, most_inputs=2),
    "MAXIMUM": Signature(55, most_inputs=2),
    "ARG_MAX": Signature(56, most_inputs=2, options_type=40, option_count=1),
    "MINIMUM": Signature(57, most_inputs=2),
    "NEG": Signature(59, most_inputs=1),
    "PADV2": Signature(60, most_inputs=3),
    "SLICE": Signature(65, most_inputs=3),
    "TRANSPOSE_CONV": Signature(67, most_inputs=4, options_type=49, option_count=5),
    "EXPAND_DIMS": Signature(70, most_inputs=2),
    "LOG": Signature(73, most_inputs=1),
    "SQRT": Signature(75, most_inputs=1),
    "RSQRT": Signature(76, most_inputs=1),
    "SHAPE": Signature(77, most_inputs=1, options_type=55, option_count=1),
    "REDUCE_MAX": Signature(82, most_inputs=2, options_type=27, option_count=1),
    "PACK": Signature(83, most_inputs=None, options_type=59, option_count=2),
    "UNPACK": Signature(88, most_inputs=1, options_type=64, option_count=2),
    "FLOOR_DIV": Signature(90, most_inputs=2),
    "SQUARE": Signature(92, most_inputs=1),
    "RESIZE_NEAREST_NEIGHBOR": Signature(97, most_inputs=2, options_type=74, option_count=2),
    "LEAKY_RELU": Signature(98, most_inputs=1, options_type=75, option_count=1),
    "SQUARED_DIFFERENCE": Signature(99, most_inputs=2),
    "MIRROR_PAD": Signature(100, most_inputs=2, options_type=77, option_count=1),
    "ABS": Signature(101, most_inputs=1),
    "CEIL": Signature(104, most_inputs=1),
    "GATHER_ND": Signature(107, most_inputs=2),
    "ELU": Signature(111, most_inputs=1),
    "QUANTIZE": Signature(114, most_inputs=1),
    "ROUND": Signature(116, most_inputs=1),
    "HARD_SWISH": Signature(117, most_inputs=1),
    "DENSIFY": Signature(124, most_inputs=1),
    "GELU": Signature(150, most_inputs=1, options_type=116, option_count=1),
    "Convolution2DTransposeBias": Signature(CUSTOM, most_inputs=3),
}
_BUILTIN_NAMES = {signature.code: name for name, signature in SIGNATURES.items() if signature.code != CUSTOM}


def operator_name(code: int) -> str:
    return _BUILTIN_NAMES.get(code) or _name_in_schema("BuiltinOperator", code) or f"operator number {code}"


def custom_operator_name(text: str) -> str:
    """One that is named like a built-in operator is not that operator."""
    return f"custom operator {text!r}" if not text or text in _BUILTIN_NAMES.values() else text


def type_name(code: int) -> str:
    return _name_in_schema("TensorType", code).lower() or f"number {code}"


def _name_in_schema(enumeration: str, code: int) -> str:
    with importing("tflite"):
        import tflite  # slow to import, and needed only to word a refusal

    return next((name for name, value in vars(getattr(tflite, enumeration)).items() if value == code), "")
