"""The numbers that TFLite's schema gives to types, and to the operators that upfold converts."""

from typing import Any

import numpy as np

TYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 9: "int8"}.items()
}
CUSTOM = 32
OPERATOR_NAMES = {
    0: "ADD",
    1: "AVERAGE_POOL_2D",
    2: "CONCATENATION",
    3: "CONV_2D",
    4: "DEPTHWISE_CONV_2D",
    5: "DEPTH_TO_SPACE",
    6: "DEQUANTIZE",
    8: "FLOOR",
    9: "FULLY_CONNECTED",
    14: "LOGISTIC",
    17: "MAX_POOL_2D",
    18: "MUL",
    19: "RELU",
    20: "RELU_N1_TO_1",
    21: "RELU6",
    22: "RESHAPE",
    23: "RESIZE_BILINEAR",
    25: "SOFTMAX",
    28: "TANH",
    34: "PAD",
    36: "GATHER",
    40: "MEAN",
    41: "SUB",
    42: "DIV",
    43: "SQUEEZE",
    45: "STRIDED_SLICE",
    47: "EXP",
    49: "SPLIT",
    53: "CAST",
    54: "PRELU",
    55: "MAXIMUM",
    56: "ARG_MAX",
    57: "MINIMUM",
    59: "NEG",
    60: "PADV2",
    65: "SLICE",
    67: "TRANSPOSE_CONV",
    70: "EXPAND_DIMS",
    73: "LOG",
    75: "SQRT",
    76: "RSQRT",
    77: "SHAPE",
    82: "REDUCE_MAX",
    83: "PACK",
    88: "UNPACK",
    90: "FLOOR_DIV",
    92: "SQUARE",
    97: "RESIZE_NEAREST_NEIGHBOR",
    98: "LEAKY_RELU",
    99: "SQUARED_DIFFERENCE",
    100: "MIRROR_PAD",
    101: "ABS",
    104: "CEIL",
    107: "GATHER_ND",
    111: "ELU",
    114: "QUANTIZE",
    116: "ROUND",
    117: "HARD_SWISH",
    124: "DENSIFY",
    150: "GELU",
}


def operator_name(code: int) -> str:
    return OPERATOR_NAMES.get(code) or _name_in_schema("BuiltinOperator", code) or f"operator number {code}"


def type_name(code: int) -> str:
    return _name_in_schema("TensorType", code).lower() or f"number {code}"


def _name_in_schema(enumeration: str, code: int) -> str:
    import tflite  # slow to import, and needed only to word a refusal

    return next((name for name, value in vars(getattr(tflite, enumeration)).items() if value == code), "")
