"""The algebra of sizes: what it simplifies, and that it never changes a value."""

import operator
import pickle
import random

import pytest

from upfold.ir import dims
from upfold.ir.dims import Sizes, broadcast, maximum, minimum, symbol
from upfold.support.integers import ceil_div

N, H, W = map(symbol, "NHW")


@pytest.mark.parametrize(
    ("size", "same"),
    [
        (H + 2 - H, 2),
        ((H - 1) // 2 + 1, ceil_div(H, 2)),
        (ceil_div(ceil_div(H, 2), 2), ceil_div(H, 4)),
        ((4 * H + 6) // 4, H + 1),
        (6 * H % 3, 0),
        (N * 120 * (W // 4 + 1) // (N * 120), W // 4 + 1),
        ((H * H - W * W) // (H + W), H - W),
        (maximum(H + 1, 0), H + 1),
        (minimum(H, H + W), H),
        (broadcast(H, 1), H),
        (broadcast(H, 7), 7),
        (broadcast(broadcast(H, W), W), broadcast(H, W)),
        (dims.equal(H, -1), 0),
    ],
    ids=str,
)
def test_simplifications(size, same):
    assert size == same
    assert type(size) is type(same)


FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (maximum, max),
    (minimum, min),
    (dims.less, lambda a, b: int(a < b)),
    (dims.equal, lambda a, b: int(a == b)),
    (operator.floordiv, operator.floordiv),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
]


@pytest.mark.parametrize("seed", range(10))
def test_random_expressions_keep_their_values(seed):
    generator = random.Random(seed)
    for _ in range(300):
        free = {dim: generator.randrange(40) for dim in (N, H, W)}
        known = [*free.items(), *((n, n) for n in (-3, 1, 2, 2, 3, 4, 8))]
        for _ in range(8):
            (a, x), (b, y) = generator.choice(known), generator.choice(known)
            symbolic, plain = generator.choice(FUNCTIONS)
            if (y or plain not in (operator.floordiv, operator.mod)) and abs(value := plain(x, y)) < 2**40:
                known.append((size := symbolic(a, b), value))
                assert Sizes(free)[size] == value, size
                assert value >= 0 or not dims.is_natural(size)


def test_sizes_survive_pickling():
    size = maximum(H * W // 7, N) + 1
    assert pickle.loads(pickle.dumps(size)) == size


def test_long_and_explosive_chains_stay_small():
    deep, square, value = H, H + W + 1, 100
    for _ in range(3000):
        deep, square, value = maximum(deep // 2 * 3 % 1001, 5), square * square, max(value // 2 * 3 % 1001, 5)
    sizes = Sizes({H: 100, W: 2})
    assert sizes[deep] == value
    assert abs(sizes[square]) < 2**600
    assert len(repr(square)) < 10_000


def test_printing():
    assert repr(N * ceil_div(H, 2) * 3 - 1) == "3*N*((H+1)//2)-1"
