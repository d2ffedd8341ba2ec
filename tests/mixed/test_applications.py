"""Other people's programs and models, unchanged."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from PIL import Image
from text_detectors import installed_file

import upfold
from upfold.frontends.onnx import cut_graph
from upfold.frontends.onnx.mixed.sessions import open_alone
from upfold.frontends.onnx.mixed.submodel import tensor_type
from upfold.runtime.handover.region import Region
from upfold.runtime.handover.reports import trace

EXAMPLES = Path(__file__).parents[2] / "examples"
EXEC = ["-m", "upfold", "exec"]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def python(*arguments, text=None):
    done = subprocess.run([sys.executable, *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "FallbackWarning" not in done.stderr
    return done.stdout


def sample(name):
    return installed_file("scikit-image", f"skimage/data/{name}")


def read_sound(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def test_rapidocr_reads_the_same_text():
    command = [EXAMPLES / "read_text.py", sample("page.png"), sample("text.png")]
    text = python(*EXEC, *command)
    assert "Region-based segmentation" in text
    assert text == python(*command)


@pytest.mark.parametrize(
    "name", ["PP-OCRv6_det_small", "PP-OCRv6_rec_small", "ch_ppocr_mobile_v2.0_cls_mobile"]
)
def test_rapidocr_models_are_taken(name):
    model = upfold.InferenceSession(installed_file("rapidocr", f"rapidocr/models/{name}.onnx"))
    assert model.is_accelerated


def test_piper_writes_the_same_speech(tmp_path):
    voice, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    piper = ["-m", "piper", "--model", voice, "--noise-scale", "0", "--noise-w-scale", "0", "--output-file"]
    text = "Good morning. The river bends twice before it reaches the town."
    python(*piper, tmp_path / "plain.wav", text=text)
    python(*EXEC, *piper, tmp_path / "upfold.wav", text=text)
    plain, ours = read_sound(tmp_path / "plain.wav"), read_sound(tmp_path / "upfold.wav")
    assert plain.size > 40_000
    assert 0 < np.abs(ours - plain).max() <= 1e-3  # with no difference at all, upfold did not run


def test_speech_example(tmp_path):
    python(EXAMPLES / "speak.py", "Good morning.", tmp_path / "speech.wav")
    assert read_sound(tmp_path / "speech.wav").std() > 0.02


def test_kokoro_runs():
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = np.zeros((1, 256), np.float32)  # its voices are files of their own
    feed = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": style,
        "speed": np.ones(1, "f"),
    }
    model = upfold.load(path)
    (got,), (expected,) = model.run(feed).values(), onnxruntime.InferenceSession(path).run(None, feed)
    assert got.shape == expected.shape
    assert np.isfinite(got).all()
    # Its phases wrap, so a change of 1e-7 gives another wave in ONNX Runtime too. Regions can be compared.
    file, errors = model._file, []
    steps, values, _ = trace(model._mixed, feed)
    for step in steps:
        if isinstance(step, Region):
            types = dict.fromkeys(step.inputs, tensor_type(TensorProto.FLOAT))
            cut = cut_graph(file.model.graph, step.inputs, step.outputs)
            session = open_alone(file, cut, types, model._mixed.settings.host).session
            theirs = session.run(step.outputs, {name: values[name] for name in step.inputs})
            errors += [
                np.linalg.norm(values[name] - y) / np.linalg.norm(y)
                for name, y in zip(step.outputs, theirs, strict=True)
            ]
    print(f"largest difference {max(errors):.1e}")
    assert max(errors) < 1e-4


def test_portrait_example(tmp_path):
    python(EXAMPLES / "cut_out_portrait.py", sample("astronaut.png"), tmp_path / "cut.png")
    alpha = np.asarray(Image.open(tmp_path / "cut.png"))[..., 3]
    assert alpha[120, 225] > 240  # her face
    assert alpha[30, 480] < 15
