"""Other people's programs and models, unchanged."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from text_detectors import installed_file

import upfold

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


def test_portrait_example(tmp_path):
    python(EXAMPLES / "cut_out_portrait.py", sample("astronaut.png"), tmp_path / "cut.png")
    alpha = np.asarray(Image.open(tmp_path / "cut.png"))[..., 3]
    assert alpha[120, 225] > 240  # her face
    assert alpha[30, 480] < 15
