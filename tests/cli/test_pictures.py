"""Pictures as people save them give the same pixels as a plain one."""

import mmap

import numpy as np
import pytest
from PIL import ExifTags, Image

import upfold
from upfold.cli.huge_pictures import HugePicture
from upfold.cli.pictures import read_picture
from upfold.cli.text_detection import detector_input
from upfold.runtime.signature import TensorInfo

GREYS = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
PLAIN = Image.fromarray(GREYS).convert("RGB")


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", PLAIN.convert("L")),
        ("palette.png", PLAIN.quantize()),
        ("opaque.png", PLAIN.convert("RGBA")),
        ("ink on nothing.png", Image.fromarray(np.dstack([np.zeros_like(GREYS), 255 - GREYS]))),
        ("16-bit.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("big-endian.tiff", Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2"))),
        ("16-bit.pgm", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("cmyk.tiff", PLAIN.convert("CMYK")),
    ],
)
def test_storage_does_not_matter(tmp_path, name, picture):
    picture.save(tmp_path / name)
    np.testing.assert_array_equal(read_picture(tmp_path / name), PLAIN)


@pytest.mark.parametrize(
    ("mode", "ending"), [("RGB", "png"), *((mode, "tiff") for mode in ("RGB", "L", "RGBA", "CMYK"))]
)
def test_a_turned_picture_comes_upright(tmp_path, mode, ending):
    exif, path = Image.Exif(), tmp_path / f"été tourné.{ending}"
    exif[ExifTags.Base.Orientation] = 6
    PLAIN.convert(mode).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    np.testing.assert_array_equal(read_picture(path), PLAIN)


@pytest.mark.parametrize(
    ("mode", "ending", "options"),
    [
        *[
            (mode, ending, {})
            for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            for ending in ("png", "tiff")
        ],
        *[(mode, "tiff", {"compression": "tiff_lzw"}) for mode in ("1", "LA", "RGB", "CMYK")],
        *[(mode, ending, {}) for mode in ("L", "RGB") for ending in ("bmp", "jpg", "ppm")],
        ("RGB", "tiff", {"compression": "jpeg"}),
        ("RGB", "png", {"transparency": (0, 0, 0)}),
        ("1", "png", {"transparency": 0}),
    ],
)
def test_a_huge_picture_is_decoded_into_a_file(tmp_path, monkeypatch, mode, ending, options):
    pixels, path = np.random.default_rng(0).integers(0, 256, (16, 24, 4), np.uint8), tmp_path / f"x.{ending}"
    pixels[3:6] = 0
    picture = Image.fromarray(pixels[..., 0] * np.uint16(257) if mode == "I;16" else pixels)
    (picture.convert("RGB") if mode == "P" else picture).convert(mode).save(path, **options)
    memories, map_file = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *given: memories.append(map_file(*given)) or memories[-1])
    info = TensorInfo("x", (1, None, None, 3), np.dtype(np.uint8))
    part = HugePicture(path, info, "channels_last", tmp_path)[:, 2:15, 5:24]
    np.testing.assert_array_equal(part[0], np.asarray(read_picture(path))[2:15, 5:24])
    assert any(memories[0][:])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_values_without_a_range_are_refused(tmp_path, dtype):
    Image.fromarray(GREYS.astype(dtype)).save(tmp_path / "measured.tiff")
    with pytest.raises(upfold.Error, match=r"do not say what white is: pass an \.npy file"):
        read_picture(tmp_path / "measured.tiff")


@pytest.mark.parametrize(
    ("size", "expected"), [((1, 1), (736, 736)), ((4000, 3000), (1152, 1536)), ((5000, 3), (32, 1536))]
)
def test_any_picture_gets_a_size_that_the_detector_takes(size, expected):
    assert detector_input(Image.new("RGB", size)).shape == (1, 3, *expected)
