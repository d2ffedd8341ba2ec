"""As a script, saves what this processor computes, for tests/emulated to compare another's with."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
from method_sample import SAMPLES
from text_detectors import DETECTORS, installed_file, scanned_page

import upfold


def layer_result(sample):
    with sample.forced():
        return sample, sample.problem.layer()(sample.problem.x)


def model_results():
    inputs = {"PP-OCRv4": (installed_file(*DETECTORS["PP-OCRv4"]), scanned_page(192, 96))}
    if folder := os.environ.get("UPFOLD_TEST_MODELS"):
        picture = np.moveaxis(scanned_page(224, 224) * 127 + 128, 1, -1).astype(np.uint8)
        inputs["MobileNet"] = (Path(folder, "mobilenetv2_int8.tflite"), picture)
    return {name: (str(path), x, upfold.load(path)(x)) for name, (path, x) in inputs.items()}


if __name__ == "__main__":
    results = {"layers": [layer_result(sample) for sample in SAMPLES], "models": model_results()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
