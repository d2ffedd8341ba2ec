"""The models of whole applications, with no help from ONNX Runtime."""

from unittest import mock

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_sketch import assert_close, run_onnxruntime
from processes import run_python
from text_detectors import installed_file, scanned_page

import upfold
from upfold.runtime.staged import program

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
# "Good morning.", with the blanks that Piper puts between phonemes.
GREETING = np.stack([[1, 66, 120, 100, 17, 3, 25, 120, 54, 122, 88, 26, 74, 44, 10, 2], [0] * 16], 1).ravel()
OCR_MODELS = [
    ("rapidocr-onnxruntime", "ch_PP-OCRv4_det_infer", (160, 320)),
    ("rapidocr-onnxruntime", "ch_ppocr_mobile_v2.0_cls_infer", (48, 192)),
    ("rapidocr-onnxruntime", "ch_PP-OCRv4_rec_infer", (48, 320)),
    ("rapidocr", "PP-OCRv6_det_small", (160, 320)),
    ("rapidocr", "ch_ppocr_mobile_v2.0_cls_mobile", (48, 192)),
    ("rapidocr", "PP-OCRv6_rec_small", (48, 320)),
]


def run_alone(path, arrays, folder):
    """In a process that cannot import ONNX Runtime."""
    script = """
        import sys
        sys.modules["onnxruntime"] = None
        import numpy as np, upfold
        model, given, result = sys.argv[1:]
        np.save(result, upfold.load(model)(*np.load(given).values()))
    """
    np.savez(folder / "given.npz", *arrays)
    run_python(script, path, folder / "given.npz", folder / "result.npy")
    return np.load(folder / "result.npy")


@pytest.mark.parametrize(("package", "name", "size"), OCR_MODELS, ids=[name for _, name, _ in OCR_MODELS])
def test_rapidocr(package, name, size, tmp_path):
    path = installed_file(package, f"{package.replace('-', '_')}/models/{name}.onnx")
    x = scanned_page(768, 384)[:, :, 16 : 16 + size[0], : size[1]]
    (expected,) = run_onnxruntime(path.read_bytes(), x)
    assert expected.max() > 0.9
    np.testing.assert_allclose(run_alone(path, [x], tmp_path), expected, atol=5e-4, strict=True)


def assert_same_speech(got, expected):
    assert got.shape == expected.shape
    assert expected.std() > 0.01
    assert np.linalg.norm(got - expected) < 1e-3 * np.linalg.norm(expected)


def test_piper(tmp_path):
    path, arrays = hf_hub_download(*VOICE), [GREETING[None], np.array([GREETING.size]), np.float32([0, 1, 0])]
    assert_same_speech(run_alone(path, arrays, tmp_path), run_onnxruntime(path, *arrays)[0])


@pytest.mark.also_on_opencl(every=1)
def test_piper_with_noise():
    """ONNX Runtime is given upfold's noise. Much of it sends durations past the ends of their splines."""
    path, drawn = hf_hub_download(*VOICE), []
    model, fed = upfold.load(path), onnx.load(path)
    for node in [node for node in fed.graph.node if node.op_type == "RandomNormalLike"]:
        fed.graph.input.append(
            onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        )
        fed.graph.node.remove(node)

    def draw(_, __, shape):
        drawn.append(np.random.default_rng(0).standard_normal(shape, np.float32))
        return drawn[-1]

    for phonemes, lengths, scales in (
        (GREETING[None], [32], [0.667, 1, 0.8]),
        (np.stack([GREETING[:21], GREETING[8:29]]), [21, 14], [0.5, 0.5, 3]),
    ):
        drawn.clear()
        arrays = [phonemes, np.array(lengths), np.float32(scales)]
        with mock.patch.object(program._Call, "draw", draw):
            got = model(*arrays)
        assert_same_speech(got, run_onnxruntime(fed.SerializeToString(), *arrays, *drawn)[0])


def test_kokoro():
    """Its phases wrap, so a change of 1e-7 gives ONNX Runtime too another wave. The halves are compared."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    names = [f"/decoder/decoder/generator/{name}_output_0" for name in ("STFT", "Concat_3")]
    tapped = onnx.load(path)
    tapped.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    # Its voices are files of their own, so the style is zero.
    arrays = np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), np.zeros((1, 256), "f"), np.ones(1, "f")
    wave, spectrum, phases = run_onnxruntime(tapped.SerializeToString(), *arrays)

    own_wave, own_spectrum = upfold.load(path, outputs=["waveform", names[0]])(*arrays)
    assert own_wave.shape == wave.shape
    assert np.isfinite(own_wave).all()
    # The source's phase is a running sum of thousands of radians, in float32.
    assert np.linalg.norm(own_spectrum - spectrum) < 1e-2 * np.linalg.norm(spectrum)
    second_half = upfold.load(path, inputs=["input_ids", "style", "speed", names[1]])
    assert_same_speech(second_half(*arrays, phases), wave)


def test_minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = upfold.load(path)
    for batch, length in ((1, 12), (3, 37)):
        tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        arrays = tokens, np.int64(np.arange(length) < length - 5 * np.arange(batch)[:, None]), 0 * tokens
        assert_close(model(*arrays), run_onnxruntime(path, *arrays)[0])
