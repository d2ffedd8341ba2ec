"""Where the back ends keep what they could work out again."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("UPFOLD_CACHE_DIR") or platformdirs.user_cache_dir("upfold"))


def write_whole(path: Path, contents: bytes) -> None:
    """A rename is atomic, so racing processes see a whole file or none."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging) / path.name
        staged.write_bytes(contents)
        staged.replace(path)
