"""Speaks with a Piper voice whose vocoder is streamed, and prints the time to the first sound.

pip install onnxruntime huggingface_hub
python examples/streaming_speech.py speech.wav
"""

import argparse
import json
import time
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import upfold

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FRAMES, SOUND = "/Mul_7_output_0", "/dec/Tanh_output_0"  # the vocoder's input and output
# "The first sound is ready long before the last one, and no one can hear where the pieces meet."
PHONEMES = (
    "ðə fˈɜːst sˈaʊnd ɪz ɹˈɛdi lˈɔŋ bᵻfˌoːɹ ðə lˈæst wˈʌn, "  # noqa: RUF001
    "ænd nˈoʊ wˈʌn kæn hˈɪɹ wˌɛɹ ðə pˈiːsᵻz mˈiːt."  # noqa: RUF001
)


def make_frames(voice, settings, phonemes):
    """Runs what comes before the vocoder. That looks at the whole sentence, so it cannot be streamed."""
    model = onnx.shape_inference.infer_shapes(onnx.load(voice))
    front = onnx.utils.Extractor(model).extract_model(["input", "input_lengths", "scales"], [FRAMES])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle workers would spin, and take the cores from the vocoder
    session = onnxruntime.InferenceSession(front.SerializeToString(), options)
    numbers = settings["phoneme_id_map"]
    if unknown := set(phonemes) - set(numbers):
        raise SystemExit(f"The voice has no phonemes {sorted(unknown)}")
    # The voice expects a start mark, an end mark, and a gap after all but that.
    ids = [number for symbol in "^" + "_".join(["", *phonemes, "$"]) for number in numbers[symbol]]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32(scales)}
    start = time.perf_counter()
    (frames,) = session.run(None, inputs)
    return frames, time.perf_counter() - start


def speak(vocoder, frames, chunk):
    """Yields the sound as it becomes ready. A player would take each piece at once."""
    stream = vocoder.stream()
    for start in range(0, frames.shape[2], chunk):
        if (piece := stream.push(frames[:, :, start : start + chunk])).size:
            yield piece
    yield stream.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, help="a new WAV file to write")
    parser.add_argument("--phonemes", default=PHONEMES, help="as `espeak-ng --ipa` prints them")
    parser.add_argument("--chunk", type=int, default=32, help="frames in each push")
    arguments = parser.parse_args()
    if arguments.chunk < 1:
        parser.error("--chunk must be at least 1")
    if arguments.output and arguments.output.exists():
        parser.error(f"{arguments.output} exists")

    voice, settings_file = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    settings = json.loads(Path(settings_file).read_text(encoding="utf-8"))
    frames, front_seconds = make_frames(voice, settings, arguments.phonemes)
    vocoder = upfold.load(voice, inputs=[FRAMES], outputs=[SOUND])
    # Kernels are compiled and weights are packed once, as in a server that has spoken before.
    vocoder(frames), list(speak(vocoder, frames, arguments.chunk))

    start = time.perf_counter()
    pieces, times = zip(
        *[(y, time.perf_counter() - start) for y in speak(vocoder, frames, arguments.chunk)], strict=True
    )
    start = time.perf_counter()
    whole = vocoder(frames)
    whole_seconds = time.perf_counter() - start

    sound, rate = np.concatenate(pieces, axis=2), settings["audio"]["sample_rate"]
    print(f"{sound.size / rate:.1f} s of speech; its frames took {front_seconds * 1e3:.0f} ms")
    print(f"Time to the first sound: {times[0] * 1e3:.1f} ms more ({whole_seconds * 1e3:.1f} ms unstreamed)")
    print(f"Time to the last sound: {times[-1] * 1e3:.1f} ms; latency: {vocoder.stream().latency} frames")
    print(
        f"Relative difference from the whole run: {np.linalg.norm(sound - whole) / np.linalg.norm(whole):.1e}"
    )
    if arguments.output:
        with arguments.output.open("xb") as file, wave.open(file, "wb") as writer:
            writer.setparams((1, 2, rate, 0, "NONE", ""))
            writer.writeframes((sound * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    main()
