"""Inputs and weights whose sizes vary widely from place to place, and the promise that holds for them."""

import numpy as np

from upfold import reference

TOLERANCE = 1e-4


def _input(change):
    """Makes `change(x, random, widest ratio)`, which is for channels-first, fit a problem."""

    def make(problem, random):
        x = change(random.standard_normal(problem.shape), random, 1e3 if problem.dtype == "float16" else 1e12)
        x = np.moveaxis(x, 1, -1) if problem.layout == "channels_last" else x
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(x, problem.dtype)

    return make


def _pixels(x, random, share):
    return random.random((len(x), 1, *x.shape[2:])) < share


def _block(x, random):
    inside = np.zeros(x.shape, bool)
    starts = [random.integers(n) for n in x.shape[2:]]
    inside[..., *(slice(s, s + n // 2 + 1) for s, n in zip(starts, x.shape[2:], strict=True))] = True
    return inside


def _heat(x, random, most):
    """Ratios of all sizes: the hardest are those that only just need no repair."""
    return most ** (random.random((len(x), 1, *x.shape[2:])) ** 2)


def _one_channel(x, random):
    return (np.arange(x.shape[1]) == random.integers(x.shape[1])).reshape(-1, *[1] * (x.ndim - 2))


INPUTS = {
    "hot pixels": _input(lambda x, r, most: np.where(_pixels(x, r, 0.03), x * _heat(x, r, most), x)),
    "one hot channel": _input(
        lambda x, r, most: np.where(_pixels(x, r, 0.05) & _one_channel(x, r), _heat(x, r, most), x)
    ),
    "hole": _input(lambda x, r, most: np.where(_block(x, r), 0, abs(x))),
    "quiet part": _input(lambda x, r, most: np.where(_block(x, r), x / most ** r.random(), x)),
    "no-data marker": _input(lambda x, r, most: np.where(_block(x, r), -(most**1.5 + most**1.7 // 1e9), x)),
    "wide range": _input(lambda x, r, most: x * most ** (r.random((len(x), 1, *x.shape[2:])) - 0.5)),
    "lone values": _input(lambda x, r, most: x * (r.random(x.shape) < 0.1 / x.shape[1])),
    "faint dots": _input(lambda x, r, most: x * _pixels(x, r, 0.1) / most**1.8),
    "not finite": _input(
        lambda x, r, most: np.where(
            _pixels(x, r, 0.03) & _one_channel(x, r), r.choice([np.nan, np.inf, -np.inf], x.shape), x
        )
    ),
}

WEIGHTS = {
    "plain": lambda w, r: w,
    "positive": lambda w, r: abs(w),
    "zero taps": lambda w, r: w * (r.random(w.shape[2:]) < 0.5),
    "tiny taps": lambda w, r: w * 1e-6 ** r.random(w.shape[2:]),
    "dead channels": lambda w, r: w * (r.random((1, w.shape[1], *[1] * (w.ndim - 2))) < 0.5),
    "uneven channels": lambda w, r: w * 1e-4 ** r.random((len(w), *[1] * (w.ndim - 1))),
    "pruned": lambda w, r: w * (r.random(w.shape) < 0.05),
}


def assert_accurate_everywhere(problem, x, weight, bias, y, note):
    def layer(*arrays):
        return getattr(reference, problem.operator)(*arrays, **problem.options)

    with np.errstate(all="ignore"):
        exact = layer(x, weight, bias)
        stored = exact.astype(y.dtype)
        sizes = layer(abs(x), abs(weight), None)
    finite, axis = np.isfinite(stored), 1 if problem.layout == "channels_first" else -1
    np.testing.assert_array_equal(np.where(finite, 0, y), np.where(finite, 0, stored), note)
    y, exact, stored, sizes = (np.where(finite, array, 0) for array in (y, exact, stored, sizes))

    def norms(array):
        return np.linalg.norm(array.astype(np.float64), axis=axis)

    # The bias only has to be added, and the sum stored.
    allowed = TOLERANCE * norms(sizes) + norms(np.spacing(abs(stored))) * (1 if y.itemsize == 2 else 100)
    errors = norms(y - exact)
    assert (errors <= allowed).all(), f"{note}: {(errors / allowed).max():.2g} times the bound for {problem}"
    empty = np.expand_dims(norms(sizes) == 0, axis)
    np.testing.assert_array_equal(y * empty, stored * empty, f"{note}: zeros must give the bias")
