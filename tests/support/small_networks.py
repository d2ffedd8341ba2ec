"""A network with most kinds of step, made without ONNX Runtime so that a fresh process starts quickly."""

import numpy as np
from onnx import numpy_helper, parser
from small_models import HEADER


def encoder_decoder(width=16):
    """For pictures of three channels, whose sides are multiples of 2."""
    model = parser.parse_model(
        f"""{HEADER} g (float[n, 3, h, w] x) => (float[n, 1, h, w] y) <float[4] twice = {{1, 1, 2, 2}}> {{
            down = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, stem)
            active = Relu(down)
            mixed = Conv <pads = [1, 1, 1, 1]> (active, full)
            spread = Conv <pads = [1, 1, 1, 1], group = {width}> (mixed, depthwise)
            sum = Add(spread, active)
            up = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (sum, transposed)
            resized = Resize <mode = "linear"> (active, , twice)
            both = Concat <axis = 1> (up, resized)
            y = Conv(both, head)
        }}"""
    )
    shapes = {
        "stem": (width, 3, 3, 3),
        "full": (width, width, 3, 3),
        "depthwise": (width, 1, 3, 3),
        "transposed": (width, width, 4, 4),
        "head": (1, 2 * width, 1, 1),
    }
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    return model.SerializeToString()


def page(height, width):
    return np.random.default_rng(height).standard_normal((1, 3, height, width), np.float32)
