"""Loads and runs damaged models, and compares them with ONNX Runtime.

`python onnx_fuzzing.py FIRST COUNT` prints a line for each fault, and then the count of each outcome.
"""

import json
import mmap
import os
import random
import re
import signal
import sys
import traceback
import warnings
from collections import Counter
from math import prod

import numpy as np
import onnx
import onnxruntime
from onnx_mutations import mutated
from onnx_seeds import PICTURE, seed_models

import upfold

SEEDS = seed_models()
OUTCOMES = ["refused", "refused at the call", "ran", "compared", "too large", "fault"]
MOST_ELEMENTS = 1 << 18
MOST_SECONDS = 10


def mutant(number):
    return mutated(random.Random(number), SEEDS[number % len(SEEDS)])


def inputs_for(model):
    rng, feed = np.random.default_rng(0), {}
    for info in model.inputs:
        usual = (*PICTURE, *[2] * len(info.shape))
        shape = [size if type(size) is int else free for size, free in zip(info.shape, usual, strict=False)]
        if prod(filter(None, shape)) > MOST_ELEMENTS or info.dtype.kind not in "fiub":
            return None
        values = rng.standard_normal(shape) if info.dtype.kind == "f" else rng.integers(0, 256, shape)
        feed[info.name] = np.asarray(values, info.dtype)
    return feed


def by_onnxruntime(data, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)
        return dict(
            zip([value.name for value in session.get_outputs()], session.run(None, feed), strict=True)
        )
    except Exception:
        return None


def is_known_to_differ(data):
    """ONNX Runtime departs from the specification in some automatic padding, and garbles odd Casts.

    Its random numbers are others, and so is its order where none is asked for. Its positions on a
    grid overflow, and it scatters no means.
    """
    graph = onnx.ModelProto.FromString(data).graph
    for node in graph.node:
        if node.op_type == "GridSample" and any(
            (np.abs(onnx.numpy_helper.to_array(t)) > 2**31).any()
            for t in graph.initializer
            if t.name in node.input
        ):
            return True
        given = {attribute.name: attribute for attribute in node.attribute}
        if (
            {"saturate", "sorted"} & given.keys()
            or ("reduction" in given and given["reduction"].s == b"mean" and "Scatter" in node.op_type)
            or node.op_type.startswith(("Random", "Bernoulli"))
            or (
                "auto_pad" in given
                and (
                    {"ceil_mode", "dilations"} & given.keys()
                    or ("strides" in given and max(given["strides"].ints, default=1) > 3)
                )
            )
        ):
            return True
    return False


def assert_agrees(got, expected):
    """This looks for another meaning, not another rounding, and a rounding may move a few steps of 8 bits."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"{got.shape}, not {expected.shape}"
    if got.dtype.kind in "fiu":
        got, expected = got.astype(float), expected.astype(float)
        # Runtimes differ in what they make of NaN, and in where a sum overflows.
        ordinary = (np.abs(got) < 1e4) & (np.abs(expected) < 1e4)
        got, expected = got[ordinary], expected[ordinary]
        wrong = np.abs(got - expected) > 0.01 * np.abs(expected).max(initial=1)
        assert wrong.sum() <= 0.02 * wrong.size, f"{wrong.sum()} of {wrong.size} values differ"


def outcome(data, before_comparing=lambda: None):
    try:
        model = upfold.load(data)
    except upfold.Error as error:
        assert str(error).isprintable()
        return "refused"
    if (feed := inputs_for(model)) is None:
        return "too large"
    try:
        steps = model.explain({name: array.shape for name, array in feed.items()})
        shapes = [map(int, re.findall("[0-9]+", shape)) for shape in re.findall(r"-> \((.*)\)", steps)]
        if any(prod(filter(None, shape)) > MOST_ELEMENTS for shape in shapes):
            return "too large"
        results = model.run(feed)
    except upfold.Error as error:
        assert str(error).isprintable()
        return "refused at the call"
    before_comparing()
    if steps.endswith("upfold runs 0.0% of the arithmetic.") or is_known_to_differ(data):
        return "ran"
    if (expected := by_onnxruntime(data, feed)) is None:
        return "ran"
    for name, result in results.items():
        assert_agrees(result, expected[name])
    return "compared"


def work(numbers, outcomes, place):
    """`place` holds the index of the mutant in hand, and `outcomes` what it counts as should it crash."""
    for index in range(place[0], len(numbers)):

        def record(what, index=index):
            outcomes[index] = OUTCOMES.index(what)

        place[0] = index
        record("fault")
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            # A crash of the comparison's own session is no fault of upfold's.
            record(outcome(mutant(numbers[index]), lambda: record("ran")))
        except Exception as error:
            record("fault")
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"mutant {numbers[index]}: {error!r:.200} at {where.filename}:{where.lineno}", flush=True)


def fuzz(numbers):
    """Works in a child, and starts another after each crash."""
    shared = np.frombuffer(mmap.mmap(-1, 8 * (len(numbers) + 1)), np.int64)
    place, outcomes = shared[:1], shared[1:]
    while place[0] < len(numbers):
        if not (child := os.fork()):
            work(numbers, outcomes, place)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status and OUTCOMES[outcomes[place[0]]] == "fault":
            print(f"mutant {numbers[place[0]]}: ended with status {status}", flush=True)
        place[0] += 1
    return Counter(OUTCOMES[code] for code in outcomes)


def main(first, count):
    warnings.simplefilter("error", RuntimeWarning)
    onnxruntime.set_default_logger_severity(4)
    print(json.dumps(fuzz(range(int(first), int(first) + int(count)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
