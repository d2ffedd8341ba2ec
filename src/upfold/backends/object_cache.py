"""Compiled objects on disk. The cache is disposable: whatever goes wrong with it, code is compiled anew."""

import hashlib
import logging
import os
import stat
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from upfold.backends.cache_folder import cache_folder, write_whole

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 128 << 20
_WRITES_BETWEEN_TRIMS = 256  # listing a full cache takes as long as several compilations
# Only such files are ever deleted: the folder is the user's choice, and may hold others.
# A process that is killed while it writes leaves one with a suffix.
_KEYS = "upfold_" + "[0-9a-f]" * 32 + "*"
_FOLDER = "kernels"

_writes = count()


class ObjectCache:
    def __init__(self) -> None:
        try:
            folder = cache_folder() / _FOLDER
            for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
                missing.mkdir(mode=0o700, exist_ok=True)
            self._folder = folder.resolve()  # a link could be changed after the check
            self._usable = _is_private(self._folder)
        except OSError:
            self._usable = False
        else:
            if not self._usable:
                _warn_of(self._folder)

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
            if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
                self._trim()

    def _trim(self) -> None:
        """Deletes the oldest objects that pass the bound."""
        # Another process may be deleting too, and then finishes the job.
        with suppress(OSError):
            files = [(path.stat(), path) for path in self._folder.glob(_KEYS)]
            total = 0
            for status, path in sorted(files, key=lambda file: file[0].st_mtime, reverse=True):
                if (total := total + status.st_size) > _MOST_BYTES:
                    path.unlink()


def object_key(identity: str) -> str:
    """A name that the bound on size and `clear_objects` know for one of upfold's."""
    return f"upfold_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def clear_objects() -> int:
    """Deletes them all, and tells how many there were."""
    paths = list((cache_folder() / _FOLDER).glob(_KEYS))
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


@cache
def _warn_of(folder: Path) -> None:
    logging.getLogger("upfold").warning(
        "upfold keeps no kernels in %s, because other users could change it or a folder above it. "
        "Set UPFOLD_CACHE_DIR to a private folder.",
        folder,
    )


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(folder: Path) -> bool:
    """Whether nobody else can put code into `folder`, or swap it for another."""
    if os.name != "posix":
        return True
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    return all(_guards_entries(parent.stat()) for parent in folder.parents)


def _guards_entries(status: os.stat_result) -> bool:
    # Many systems give each user a group of their own, with the same number, and let it write.
    own_group = status.st_gid == os.geteuid()
    shared = status.st_mode & (stat.S_IWOTH if own_group else stat.S_IWOTH | stat.S_IWGRP)
    return status.st_uid in (0, os.geteuid()) and (not shared or bool(status.st_mode & stat.S_ISVTX))
