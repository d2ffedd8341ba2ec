"""Two products in place of a division, on every significand."""

import numpy as np
import pytest

from upfold.ir.expr.division import split_reciprocal

SIGNIFICANDS = np.arange(2**23, 2**24, dtype=np.float32)


def is_exact(divisor, high, low):
    """The product is exact in float64. The sum is not, so its error says on which side of a tie it lies."""
    product, small = SIGNIFICANDS.astype(np.float64) * high, SIGNIFICANDS * np.float32(low)
    total = product + small
    error = small - (total - product)
    total = np.where(error, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.array_equal(total.astype(np.float32), SIGNIFICANDS / np.float32(divisor))


@pytest.mark.parametrize("divisor", [3, 6, -255, 127.5, 2**0.5])
def test_usual_divisors_are_split(divisor):
    assert is_exact(divisor, *split_reciprocal(divisor))


def test_a_divisor_is_split_only_if_every_quotient_is_right():
    divisors = np.random.default_rng(0).uniform(0.01, 100, 400).astype(np.float32).tolist()
    refused = [divisor for divisor in divisors if split_reciprocal(divisor) is None]
    assert 0 < len(refused) < 100
    for divisor in [divisor for divisor in divisors if divisor not in refused][:8]:
        assert is_exact(divisor, *split_reciprocal(divisor))


@pytest.mark.parametrize("divisor", [0.0, 4.0, 1e-38, 1e38, np.inf, np.nan])
def test_other_divisors_are_not(divisor):
    assert split_reciprocal(divisor) is None
