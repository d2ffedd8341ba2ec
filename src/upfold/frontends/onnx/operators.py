"""The table of supported operators. Each family lists its own beside their converters.

One of another domain has that before its name: "com.microsoft.QLinearAdd".
"""

from upfold.frontends.onnx import (
    attention,
    branches,
    constants,
    convolutions,
    elementwise,
    functions,
    indexing,
    movement,
    products,
    qlinear,
    quantization,
    quantized_products,
    quantized_weights,
    random,
    recurrent,
    resize,
    sampling,
    scans,
    signal,
    slicing,
    statistics,
    windowed,
)
from upfold.frontends.onnx.table import Operator

OPERATORS: dict[str, Operator] = {
    **attention.OPERATORS,
    **branches.OPERATORS,
    **constants.OPERATORS,
    **convolutions.OPERATORS,
    **elementwise.OPERATORS,
    **functions.OPERATORS,
    **indexing.OPERATORS,
    **movement.OPERATORS,
    **products.OPERATORS,
    **qlinear.OPERATORS,
    **quantization.OPERATORS,
    **quantized_products.OPERATORS,
    **quantized_weights.OPERATORS,
    **random.OPERATORS,
    **recurrent.OPERATORS,
    **resize.OPERATORS,
    **sampling.OPERATORS,
    **scans.OPERATORS,
    **signal.OPERATORS,
    **slicing.OPERATORS,
    **statistics.OPERATORS,
    **windowed.OPERATORS,
}
