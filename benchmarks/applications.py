"""Times `upfold.InferenceSession` beside ONNX Runtime's, on the calls that applications make."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import upfold
from benchmarks.models import packaged_file
from benchmarks.problems import Array, relative_error
from benchmarks.tables import cell, milliseconds, print_table
from benchmarks.timing import median_seconds, wait_until_quiet

Feed = dict[str, Array]
Calls = list[tuple[Path, Feed]]  # the models that one job runs, and on what
Runner = Callable[[Feed], Sequence[Array]]

_ROUNDS = 5
_VOICES = {
    "piper": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "piper-high": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
_PROSE = (
    "the river bends twice before it reaches the town, "
    "and on quiet mornings you can hear the mill long before you see it. "
)


def report_applications(names: Sequence[str], threads: int, duration: float) -> None:
    rows = []
    for name in names:
        peers = {"ONNX Runtime": _session(onnxruntime.InferenceSession, threads, name)}
        if name in _VOICES:
            peers["OpenVINO"] = _openvino(threads)
        libraries = {"upfold": _session(upfold.InferenceSession, threads, name), **peers}
        runners = {library: _Opened(opener) for library, opener in libraries.items()}
        ratios = []
        for job, calls in JOBS[name](name):
            seconds, error = _contest(runners, calls, duration), _difference(runners, calls)
            ratios.append(min(seconds[peer] for peer in peers) / seconds["upfold"])
            times = [milliseconds(seconds.get(library)) for library in ("upfold", "ONNX Runtime", "OpenVINO")]
            rows.append([name, job, *times, cell(ratios[-1]), f"{error:.0e}"])
        rows.append([name, "geometric mean", "", "", "", cell(geometric_mean(ratios)), ""])
    print(f"threads: {threads}")
    print_table(["model", "input", "upfold ms", "ONNX Runtime", "OpenVINO", "ratio", "difference"], rows, 2)


class _Opened(dict[Path, Runner]):
    def __init__(self, opener: Callable[[Path], Runner]) -> None:
        self._opener = opener

    def __missing__(self, path: Path) -> Runner:
        return self.setdefault(path, self._opener(path))

    def run(self, calls: Calls) -> list[Array]:
        return [self[path](feed)[0] for path, feed in calls]


def _contest(runners: dict[str, _Opened], calls: Calls, duration: float) -> dict[str, float]:
    medians = defaultdict(list)
    for _ in range(_ROUNDS):
        for library, opened in runners.items():
            wait_until_quiet()
            medians[library].append(median_seconds(lambda opened=opened: opened.run(calls), duration, 1))
    return {library: min(times) for library, times in medians.items()}


def _difference(runners: dict[str, _Opened], calls: Calls) -> float:
    return max(map(relative_error, runners["upfold"].run(calls), runners["ONNX Runtime"].run(calls)))


def _session(kind: Any, threads: int, name: str) -> Callable[[Path], Runner]:
    def open_model(path: Path) -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_cpu_mem_arena = name != "rapidocr"  # as RapidOCR sets it
        if name == "rapidocr-tuned":
            # Or the sessions of one job spin against each other.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        session = kind(path, options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

    return open_model


def _openvino(threads: int) -> Callable[[Path], Runner]:
    import openvino

    from benchmarks.libraries.openvino import configuration

    def open_model(path: Path) -> Runner:
        request = openvino.Core().compile_model(path, "CPU", configuration(threads)).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return open_model


def _speech(name: str) -> Iterator[tuple[str, Calls]]:
    """Letters stand for phonemes, and the noise is off."""
    voice, settings = (
        Path(hf_hub_download("rhasspy/piper-voices", _VOICES[name] + end)) for end in ("", ".json")
    )
    codes = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    for length in (12, 45, 118, 300):
        ids = np.array(
            [[code for letter in f"^{(_PROSE * 3)[:length]}$" for code in codes[letter] + codes["_"]]]
        )
        feed = {
            "input": ids,
            "input_lengths": np.array([ids.size]),
            "scales": np.array([0, 1, 0], np.float32),
        }
        yield f"{length} phonemes", [(voice, feed)]


def _ocr(name: str) -> Iterator[tuple[str, Calls]]:
    """What RapidOCR asks of its three models for pages of three sizes."""
    from PIL import Image
    from rapidocr import RapidOCR

    engine, page = (
        RapidOCR(params={"Global.log_level": "error"}),
        np.asarray(Image.open(packaged_file("skimage", "data/page.png")).convert("RGB")),
    )
    original = onnxruntime.InferenceSession.run
    for rows, columns, scale in ((1, 1, 1), (2, 1, 2), (4, 2, 2)):
        picture = np.tile(page, (rows, columns, 1)).repeat(scale, 0).repeat(scale, 1)
        with mock.patch.object(
            onnxruntime.InferenceSession, "run", autospec=True, side_effect=original
        ) as run:
            engine(picture)
        calls = [(Path(call.args[0]._model_path), call.args[2]) for call in run.call_args_list]
        yield f"{picture.shape[1]} x {picture.shape[0]}, {len(calls)} calls", calls


def _kokoro(name: str) -> Iterator[tuple[str, Calls]]:
    path, random = (
        Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")),
        np.random.default_rng(0),
    )
    for length in (12, 45):
        style = np.zeros((1, 256), np.float32)
        feed = {
            "input_ids": random.integers(43, 69, (1, length)),
            "style": style,
            "speed": np.ones(1, np.float32),
        }
        yield f"{length} phonemes", [(path, feed)]


def _transformer(name: str) -> Iterator[tuple[str, Calls]]:
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for length in (8, 128):
        ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield f"{length} tokens", [(path, feed)]


JOBS = {
    "piper": _speech,
    "piper-high": _speech,
    "rapidocr": _ocr,
    "rapidocr-tuned": _ocr,
    "kokoro": _kokoro,
    "minilm": _transformer,
}
