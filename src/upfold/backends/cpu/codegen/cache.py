"""Compiled objects on disk. The cache is disposable: whatever goes wrong with it, code is compiled anew."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from upfold.backends.cache_folder import cache_folder, write_whole

_DIGEST_BYTES = hashlib.sha256().digest_size


class ObjectCache:
    def __init__(self) -> None:
        self._folder = cache_folder() / "cpu"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._usable = _is_private(self._folder.resolve())
        except OSError:
            self._usable = False

    def read(self, key: str) -> bytes | None:
        if self._usable:
            with suppress(OSError):
                stored = (self._folder / key).read_bytes()
                if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
                    return stored[_DIGEST_BYTES:]
        return None

    def write(self, key: str, code: bytes) -> None:
        if self._usable:
            with suppress(OSError):
                write_whole(self._folder / key, _digest(key, code) + code)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(folder: Path) -> bool:
    """Whether nobody else can put code into `folder`, or swap it for another."""
    if os.name != "posix":
        return True
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    return not any(
        mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in (p.stat().st_mode for p in folder.parents)
    )
