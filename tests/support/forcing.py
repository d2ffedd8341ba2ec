"""Overrules the CPU back end's cost model, so that tests reach what it would seldom choose."""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

from upfold.backends.cpu import Program, boxes, chains
from upfold.backends.cpu.lowering.methods import candidates


@contextmanager
def forcing_method(name, seed):
    """Layers made in this block use one of the candidates called `name`. Yields the list of those used."""
    used = []

    def choose(geometry, size, target, exact):
        target = replace(target, spare_adders=True)
        allowed = [m for m in candidates(geometry, size, target) if m.exact or not exact]
        named = [method for method in allowed if method.name == name]
        if not named:
            return allowed[0]
        used.append(random.Random(seed).choice(named))
        return used[-1]

    with mock.patch("upfold.backends.cpu.Program", partial(Program, choose=choose)):
        yield used


@contextmanager
def forcing_boxes(seed):
    """Steps scheduled in this block are cut at random, and every stage that can be nested is."""
    generator = random.Random(seed)

    def random_cut(stage, extent, *rest):
        cut = boxes.best_cut(stage, extent, *rest)
        units = cut.units(extent)
        counts = tuple(generator.randint(1, min(n, 4)) for n in units)
        return replace(cut, boxes=counts, cycles=1.0)

    with mock.patch.object(chains, "best_cut", random_cut):
        yield
