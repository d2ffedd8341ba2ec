"""Pictures as people save them, turned into plain RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from upfold.errors import Error
from upfold.ops.base import Array


def read_picture(path: Path) -> Image.Image:
    """The picture upright and in 8-bit RGB, with transparent parts on white."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read {path} as a picture: {error}") from None
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values where they need scaling.
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def to_tensor(picture: Image.Image, grey: bool = False) -> Array:
    """A (1, channels, height, width) array of values from 0 to 1."""
    pixels = np.atleast_3d(np.asarray(picture.convert("L") if grey else picture, np.float32))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / np.float32(255))


def format_of(path: Path) -> str:
    """Pillow's name for the format that `path` asks for."""
    name = Image.registered_extensions().get(path.suffix.lower())
    if name is None or name not in Image.SAVE:
        raise Error(f"cannot write a picture to {path}: use an ending such as .png or .jpg")
    return name
