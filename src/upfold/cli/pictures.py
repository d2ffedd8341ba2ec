"""Pictures as people save them, turned into plain RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image, ImageOps, UnidentifiedImageError

from upfold.runtime.explain import describe_shape
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import Array, Layout

_MOST_STRETCHED_PIXELS = 1 << 27  # the size comes from the model's file


def read_picture(path: Path) -> Image.Image:
    """The picture upright and in 8-bit RGB, with transparent parts on white."""
    with opened(path) as stored:
        return to_rgb(ImageOps.exif_transpose(stored))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """It must be decoded within the block."""
    try:
        # Given the path, Pillow would map an uncompressed TIFF, and scramble one that has to be turned.
        with path.open("rb") as file:
            picture = Image.open(file)
            if picture.mode == "F" or (picture.mode == "I" and picture.format not in ("PNG", "PPM")):
                raise ValueError("its floats or signed integers do not say what white is: pass an .npy file")
            yield picture
    except UnidentifiedImageError:
        raise Error(f"cannot read {path} as a picture: it has no format that Pillow knows") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read {path} as a picture: {error}") from None


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values where they need scaling.
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def to_tensor(
    picture: Image.Image, dtype: DTypeLike = np.float32, layout: Layout = "channels_first"
) -> Array:
    """A batch of one. Floats run from 0 to 1, int8 from -128 to 127, and other integers from 0 to 255."""
    pixels = np.atleast_3d(np.asarray(picture, np.float32))[None]
    if np.dtype(dtype).kind == "f":
        pixels /= 255
    elif np.dtype(dtype) == np.int8:
        pixels -= 128
    return np.ascontiguousarray(np.moveaxis(pixels, 3, 1) if layout == "channels_first" else pixels, dtype)


def to_input(picture: Image.Image, info: TensorInfo, layout: Layout) -> Array:
    """The picture in an input's type, grey if it has one channel, and stretched to a size that it fixes."""
    channels, height, width = picture_sizes(info, layout)
    size = (
        width if isinstance(width, int) and width else picture.width,
        height if isinstance(height, int) and height else picture.height,
    )
    if size != picture.size and size[0] * size[1] > _MOST_STRETCHED_PIXELS:
        raise Error(
            f"input {info.name!r} has shape {describe_shape(info.shape)}, too large to stretch a picture to"
        )
    picture = picture.convert("L") if channels == 1 else picture
    return to_tensor(picture.resize(size, Image.Resampling.BILINEAR), info.dtype, layout)


def picture_sizes(info: TensorInfo, layout: Layout) -> tuple[int | str | None, ...]:
    """An input's channels, height and width."""
    if len(info.shape) != 4:
        raise Error(f"input {info.name!r} has shape {describe_shape(info.shape)}, which is not a picture's")
    sizes = info.shape[1:] if layout == "channels_first" else (info.shape[3], *info.shape[1:3])
    if isinstance(sizes[0], int) and sizes[0] not in (1, 3):
        raise Error(
            f"input {info.name!r} has shape {describe_shape(info.shape)}, which is {sizes[0]} channels "
            "where a picture has 1 or 3: pass an .npy file"
        )
    return sizes


def format_of(path: Path) -> str:
    """Pillow's name for the format that `path` asks for."""
    name = Image.registered_extensions().get(path.suffix.lower())
    if name is not None:
        with suppress(KeyError, OSError, ValueError):  # some formats are only read, or hold no RGB
            Image.new("RGB", (16, 16)).save(io.BytesIO(), name)
            return name
    raise Error(f"cannot write a picture to {path}: use an ending such as .png or .jpg")
