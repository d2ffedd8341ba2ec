"""Random 8-bit data, with scales that spread a layer's results over its range."""

import math

import numpy as np

from upfold import Quantization

# Few, so that a test can check every entry of every activation table. The first makes ties.
SCALES = (1 / 32, 0.0237, 0.051)
_OUTPUT_SPREAD = 50  # in steps


def random_bytes(random, dtype, shape, extreme):
    """Extreme data hold only the ends of the range, and mostly one, so that products pile up."""
    limits = np.iinfo(dtype)
    if not extreme:
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    share_of_largest = random.choice([0.9, 0.9, 0.1, 0.5])
    return np.where(random.random(shape) < share_of_largest, limits.max, limits.min).astype(dtype)


def random_zero_points(random, dtype, count=None):
    """Mostly near the middle of the range. Otherwise at an end, zero, or anywhere."""
    least = np.iinfo(dtype).min
    kinds = [least, least + 255, 0, least + random.integers(0, 256, count)]
    near_middle = least + random.integers(118, 138, count)
    return kinds[random.integers(len(kinds))] if random.random() < 0.5 else near_middle


def random_quantization(random, dtype):
    return Quantization(random.choice(SCALES), random_zero_points(random, dtype))


def convolution_data(random, x, weight_shape, outputs, terms, extreme):
    """The weight, bias and quantization keywords for `outputs` channels that each sum `terms` products."""
    weight = random_bytes(random, random.choice(["int8", "int8", "uint8"]), weight_shape, extreme)
    weight_zero = random_zero_points(random, weight.dtype, random.choice([None, outputs]))
    source = random_quantization(random, x.dtype)
    result = Quantization(random.choice(SCALES), np.iinfo(x.dtype).min + random.integers(96, 160))

    inputs = x.astype(np.float64).ravel() - source.zero_point if x.size else np.ones(1)
    taps = weight.astype(np.float64) - np.mean(weight_zero)
    noise = math.sqrt(terms * np.mean(inputs**2) * (np.mean(taps**2) + np.var(weight_zero)))
    spread = max(math.hypot(noise, terms * inputs.mean() * taps.mean()), 1)
    multipliers = _OUTPUT_SPREAD / spread * random.uniform(0.5, 1.5, random.choice([None, outputs]))
    if source.scale == SCALES[0]:
        multipliers = 2 ** np.round(np.log2(multipliers))
    bias = (random.standard_normal(outputs) * spread / 3).astype(np.int32)
    weight_quant = Quantization(multipliers * result.scale / source.scale, weight_zero)
    return weight, bias, {"input_quant": source, "weight_quant": weight_quant, "output_quant": result}
