"""The table of supported operators. Each family lists its own beside their converters.

One of another domain has that before its name: "com.microsoft.QLinearAdd".
"""

from upfold.frontends.onnx import (
    branches,
    constants,
    convolutions,
    elementwise,
    indexing,
    movement,
    products,
    quantization,
    random,
    recurrent,
    resize,
    sampling,
    signal,
    slicing,
    statistics,
    windowed,
)
from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {
    **branches.OPERATORS,
    **constants.OPERATORS,
    **convolutions.OPERATORS,
    **elementwise.OPERATORS,
    **indexing.OPERATORS,
    **movement.OPERATORS,
    **products.OPERATORS,
    **quantization.OPERATORS,
    **random.OPERATORS,
    **recurrent.OPERATORS,
    **resize.OPERATORS,
    **sampling.OPERATORS,
    **signal.OPERATORS,
    **slicing.OPERATORS,
    **statistics.OPERATORS,
    **windowed.OPERATORS,
}
