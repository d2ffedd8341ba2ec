"""Loads, explains and runs damaged models, and compares the results with LiteRT's.

Meant for a process of its own, with one thread. A mutant's number is its seed.
"""

import faulthandler
import math
import multiprocessing
import os
import random
import traceback
import warnings
from collections import Counter

import numpy as np
from tflite_mutations import mutant
from tflite_samples import sample
from tflite_sketch import Sketch, run_litert

import upfold

_MOST_ELEMENTS_RUN = 100_000
_SECONDS_FOR_ONE = 120
_KERNELS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO")


def fuzz(numbers):
    """Prints each fault, then how many mutants ended in each way. A crash or a hang ends the process."""
    faulthandler.enable()
    outcomes = Counter()
    for number in numbers:
        with np.errstate(all="ignore"):
            data, changes = mutant(sample(number), random.Random(number))
        print("trying", number, flush=True)
        faulthandler.dump_traceback_later(_SECONDS_FOR_ONE, exit=True)
        try:
            outcomes[outcome(data)] += 1
        except Exception:
            print("FAULT", number, changes, traceback.format_exc(limit=-2))
        faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))


def outcome(data):
    try:
        with warnings.catch_warnings(action="error"):
            model = upfold.load(data, fallback=False)
            model.explain({info.name: info.shape for info in model.inputs})
            if any(math.prod(info.shape) > _MOST_ELEMENTS_RUN for info in model.inputs + model.outputs):
                return "too large to run"
            inputs = {info.name: Sketch().values(info.shape, info.dtype) for info in model.inputs}
            results = model.run(inputs)
    except upfold.Error as error:
        assert str(error).isprintable()
        return "refused"
    ours = [results[info.name] for info in model.outputs]
    assert [(y.shape, y.dtype) for y in ours] == [(info.shape, info.dtype) for info in model.outputs]
    # On a damaged model LiteRT's sets of kernels need not agree, so any one of them will do.
    differing = []
    for kernels in _KERNELS:
        if theirs := _litert_apart(data, list(inputs.values()), kernels):
            if len(ours) == len(theirs) and all(map(_agree, ours, theirs)):
                return "agreed"
            differing += [(kernels, y.shape, y.ravel()[:6]) for y in theirs]
    assert not differing, f"{[(y.shape, y.ravel()[:6]) for y in ours]}, but LiteRT gives {differing}"
    return "ran where LiteRT does not"


def _litert_apart(data, inputs, kernels):
    """LiteRT's results, or None if it refuses, crashes or hangs."""

    def work():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sending.send(run_litert(data, inputs, kernels))

    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    sending.close()
    try:
        return receiving.recv() if receiving.poll(10) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def _agree(y, expected):
    if (y.shape, y.dtype) != (expected.shape, expected.dtype):
        return False
    if y.dtype.kind != "f":
        return np.abs(y.astype(float) - expected).max() <= (1 if y.itemsize == 1 else 0)
    tolerance = 1e-5 if y.dtype == np.float32 else 2e-3
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-30))
    return np.allclose(y.astype(float), expected, rtol=0, atol=tolerance * largest, equal_nan=True)
