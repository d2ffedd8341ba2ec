"""Speaks a text with Piper, which one line puts on upfold.

pip install piper-tts huggingface_hub
python examples/speak.py "Good morning." speech.wav
"""

import sys
import wave

from huggingface_hub import hf_hub_download
from piper import PiperVoice

import upfold

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

upfold.patch_onnxruntime()

text, output = sys.argv[1:]
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
with wave.open(output, "wb") as file:
    voice.synthesize_wav(text, file)
