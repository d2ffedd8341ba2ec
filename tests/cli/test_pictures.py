"""Pictures as people save them give the same pixels as a plain one."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import upfold
from upfold.cli.pictures import read_picture
from upfold.cli.text_detection import detector_input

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
