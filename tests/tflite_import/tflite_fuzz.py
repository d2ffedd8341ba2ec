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
from tflite_mutations import mutant, values_of
from tflite_samples import operator_names, sample
from tflite_sketch import STEPS_IN_16_BITS, Sketch, run_litert, schema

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
            print("FAULT", number, operator_names(sample(number)), changes)
            print(traceback.format_exc(limit=-2))
        faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))


def outcome(data):
    try:
        with warnings.catch_warnings(action="error"):
            model = upfold.load(data, fallback=False)
            shapes = {info.name: _other_sizes(info) for info in model.inputs}
            model.explain(shapes)
            if any(math.prod(it.stored_shape) > _MOST_ELEMENTS_RUN for it in model.inputs + model.outputs):
                return "too large to run"
            inputs = {info.name: Sketch().values(shapes[info.name], info.dtype) for info in model.inputs}
            results = model.run(inputs)
    except upfold.Error as error:
        assert str(error).isprintable()
        return "refused"
    ours = [results[info.name] for info in model.outputs]
    assert all(
        info.fits(y.shape) and info.dtype == y.dtype for info, y in zip(model.outputs, ours, strict=True)
    )
    # On a damaged model LiteRT's sets of kernels need not agree, so any one of them will do.
    differing = []
    for kernels in _KERNELS:
        if theirs := _litert_apart(data, list(inputs.values()), kernels):
            if len(theirs) > 1 and any(np.isnan(y).any() for y in theirs):
                break  # a later maximum passes NaN on in upfold, but not in LiteRT
            if len(ours) == len(theirs) and all(map(_agree, ours, theirs)):
                return "agreed"
            differing += [(kernels, y.shape, y.ravel()[:6]) for y in theirs]
    assert not differing, f"{[(y.shape, y.ravel()[:6]) for y in ours]}, but LiteRT gives {differing}"
    return "ran without a comparison"


def _other_sizes(info):
    """Each free size is twice what the file stores."""
    return tuple(
        stored * (1 if size else 2) for size, stored in zip(info.shape, info.stored_shape, strict=True)
    )


def _litert_apart(data, inputs, kernels):
    """LiteRT's results, or None if it refuses, crashes, hangs or cannot be trusted."""

    def work():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if _is_comparable(data):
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


def _is_comparable(data):
    """LiteRT overflows on extreme factors, drops some NaNs, and may ignore an input that has data.

    Most of its operators read a sparse constant as if it were dense.
    """
    model = schema.ModelT.InitFromPackedBuf(data)
    return all(_is_plain(model, graph) for graph in model.subgraphs)


def _is_plain(model, graph):
    encodings = [it.quantization for it in graph.tensors if it.quantization]
    factors = [scale for it in encodings if it.scale is not None for scale in it.scale]
    for operator in graph.operators:
        factors += [getattr(operator.builtinOptions, name, 0) for name in ("alpha", "beta")]
    densify = {
        i for i, it in enumerate(model.operatorCodes) if it.builtinCode == schema.BuiltinOperator.DENSIFY
    }
    read = {i for it in graph.operators if it.opcodeIndex not in densify for i in it.inputs if i >= 0}
    constants = {
        i: values for i, it in enumerate(graph.tensors) if (values := values_of(model, it)) is not None
    }
    return (
        all(factor == 0 or 1e-6 < abs(factor) < 100 for factor in factors)
        and not any(graph.tensors[i].sparsity for i in read)
        and not any(np.isnan(values).any() for values in constants.values())
        and not constants.keys() & ([] if graph.inputs is None else graph.inputs.tolist())
    )


def _agree(y, expected):
    if (y.shape, y.dtype) != (expected.shape, expected.dtype):
        return False
    if y.dtype.kind != "f":
        steps = 0 if y.dtype == bool else {1: 1, 2: STEPS_IN_16_BITS}.get(y.itemsize, 0)
        return all(
            abs(a - b) <= steps for a, b in zip(y.ravel().tolist(), expected.ravel().tolist(), strict=True)
        )
    tolerance = 1e-5 if y.dtype == np.float32 else 2e-3
    most = np.finfo(y.dtype).max  # some of LiteRT's kernels give this for infinity
    y, expected = (it.clip(-most, most).astype(float) for it in (y, expected))
    largest = np.abs(expected[np.abs(expected) < most]).max(initial=1e-30)
    return np.allclose(y, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
