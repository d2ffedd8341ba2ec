"""Where the back ends keep what they could work out again."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Raises OSError for a user without a home, as in some containers."""
    try:
        return Path(os.environ.get("UPFOLD_CACHE_DIR") or platformdirs.user_cache_dir("upfold")).expanduser()
    except RuntimeError:
        raise OSError("this user has no home folder for a cache: set UPFOLD_CACHE_DIR") from None


def write_whole(path: Path, contents: bytes) -> None:
    """A rename is atomic, so racing processes see a whole file or none. Only the user can open it."""
    descriptor, staged = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(staged, path)
    finally:
        Path(staged).unlink(missing_ok=True)
