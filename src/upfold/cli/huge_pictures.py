"""Pictures that are too large to hold in memory, as a model's input."""

import mmap
import tempfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from upfold.cli.disk import reserve
from upfold.cli.pictures import opened, picture_sizes, to_rgb, to_tensor
from upfold.runtime.signature import TensorInfo
from upfold.support.types import Array, Layout

# For each mode, one that Pillow stores alike and that `Image.frombuffer` shares memory for.
_SHARED_MODES = {"1": "L", "LA": "RGBA", "RGB": "RGBX"} | {
    mode: mode for mode in ("L", "P", "RGBA", "CMYK", "I;16", "I;16B")
}
_MOST_PIXEL_BYTES = 4  # in Pillow's memory


class HugePicture:
    """It is decoded into a scratch file in `folder`, and becomes an array only where it is sliced."""

    def __init__(self, path: Path, info: TensorInfo, layout: Layout, folder: Path) -> None:
        self._grey, self._layout = picture_sizes(info, layout)[0] == 1, layout
        # The limit guards the memory, which this does not take.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with opened(path) as picture:
                self._picture = picture
                _back_with_file(picture, folder)
                ImageOps.exif_transpose(picture, in_place=True)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
        channels, sizes = 1 if self._grey else 3, (picture.height, picture.width)
        self.shape = (1, channels, *sizes) if layout == "channels_first" else (1, *sizes, channels)
        self.dtype = info.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        """It takes all channels, whatever `region` says of them."""
        rows, columns = region[2:] if self._layout == "channels_first" else region[1:3]
        part = self._picture.crop((columns.start, rows.start, columns.stop, rows.stop))
        part = to_rgb(part.convert("RGB") if part.mode == "RGBX" else part)
        return to_tensor(part.convert("L") if self._grey else part, self.dtype, self._layout)


def _back_with_file(picture: Image.Image, folder: Path) -> None:
    """Pillow decodes into the image that it finds. Should a version not, that only costs memory."""
    if picture.format not in ("BMP", "JPEG", "PNG", "PPM", "TIFF") or picture.mode not in _SHARED_MODES:
        return
    # A TIFF that has to be turned gives the size that it will have afterwards.
    # One in planes would be decoded by the shared mode's count of channels.
    tags = (ExifTags.Base.Orientation, ExifTags.Base.PlanarConfiguration)
    if picture.format == "TIFF" and any(picture.getexif().get(tag, 1) != 1 for tag in tags):
        return
    row_bytes = picture.width * _MOST_PIXEL_BYTES
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(row_bytes * picture.height)
        reserve(file)
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    mode = _SHARED_MODES[picture.mode]
    picture.im = Image.frombuffer(mode, picture.size, memory, "raw", mode, row_bytes, 1).im
