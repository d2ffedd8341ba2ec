"""The exceptions that upfold raises on purpose."""


class Error(ValueError):
    """A refusal. The message names the argument, what came and what was expected."""


class FallbackWarning(RuntimeWarning):
    """upfold failed where it should not have, and another runtime did the work instead."""


class Unsupported(Exception):
    """Something valid that upfold does not run. The message says which part, and may be empty."""


class OutOfMemory(Error, MemoryError):
    """The system would not grant what the work takes."""

    @staticmethod
    def on(shapes: list[tuple[int, ...]], cause: MemoryError) -> "OutOfMemory":
        if isinstance(cause, OutOfMemory):
            return cause
        listed = " and ".join(map(str, shapes))
        return OutOfMemory(f"there is not enough memory for an input of shape {listed}: {cause}")
