"""The most that a model may ask for. Each is far above real models, and is checked before the work is done."""

from upfold.errors import Error

MOST_FILE_BYTES = 1 << 31  # as in protobuf and FlatBuffers
MOST_NODES = 100_000
MOST_CONSTANT_BYTES = 1 << 33  # in all, with those in other files and those computed at load


class OverLimit(Error):
    """A model that nobody else is asked to run either."""


def check_limit(what: str, amount: int, most: int) -> None:
    if amount > most:
        raise OverLimit(f"the model has {amount:,} {what}, and the limit is {most:,}")
