"""Values that are worked out when first asked for."""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's takes a lock, which stays held for ever in a process that is forked meanwhile."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()
