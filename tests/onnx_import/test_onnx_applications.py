"""The models of whole applications, in a process that cannot import ONNX Runtime."""

from unittest import mock

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_sketch import run_onnxruntime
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
