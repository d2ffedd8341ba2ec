"""Room on the disk for files that are written through a memory map."""

import errno
import os
from typing import IO

from upfold.support.errors import Error


def reserve(file: IO[bytes]) -> None:
    """Finds a full disk now. Later, the system would end the process without a word."""
    size = os.fstat(file.fileno()).st_size
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise Error(f"there is no room for {size} bytes in the output's folder") from None
