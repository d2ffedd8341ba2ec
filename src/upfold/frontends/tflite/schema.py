"""The numbers that TFLite's schema gives to types, and its names for those that upfold does not know."""

from upfold.support.lazy import importing
from upfold.support.types import DType

TYPES: dict[int, DType] = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    15: "uint32",
    16: "uint16",
}
COMPLEX64, INT4 = 8, 17
VERSION = 3
CUSTOM = 32
LATER_OPTIONS = 256  # added to the types of options in the schema's second list of them


def type_name(code: int) -> str:
    return name_in_schema("TensorType", code).lower() or f"number {code}"


def name_in_schema(enumeration: str, code: int) -> str:
    with importing("tflite"):
        import tflite  # slow to import, and needed only to word a refusal

    return next((name for name, value in vars(getattr(tflite, enumeration)).items() if value == code), "")
