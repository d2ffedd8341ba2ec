"""The most that a model may ask for. Each is far above real models, and is checked before the work."""

from upfold.support.errors import Error

MOST_FILE_BYTES = 1 << 31  # as in protobuf and FlatBuffers
MOST_NODES = 100_000
MOST_CONNECTIONS = 1_000_000  # the inputs and outputs of all nodes
MOST_CONSTANT_BYTES = 1 << 37  # stored, with those in other files
# Of constants that stand for more than they store, as sparse and uniform ones do, counting every use.
MOST_EXPANDED_BYTES = 1 << 33
# So that a small file cannot fill the memory, what it computes is also bound to what it stores.
MOST_UNBACKED_BYTES = 1 << 30
MOST_GROWTH = 16
MOST_FOLDING_WORK = 1 << 34  # terms of sums over constants
MOST_NESTING = 64  # of functions and subgraphs


class OverLimit(Error):
    """A model that nobody else is asked to run either."""


def check_limit(what: str, amount: int, most: int) -> None:
    if amount > most:
        # Python refuses to print an integer of thousands of digits.
        told = f"{amount:,}" if amount < 10**18 else "more than 10^18"
        raise OverLimit(f"the model has {told} {what}, and the limit is {most:,}")


class Tally:
    """A limit on a total that grows."""

    def __init__(self, what: str, most: int) -> None:
        self._what, self._most, self._total = what, most, 0

    def add(self, amount: int) -> None:
        """Call it before the work that `amount` measures."""
        self._total += amount
        check_limit(self._what, self._total, self._most)


class Budget:
    """Counts one model's constants. Each amount is announced before it is spent."""

    def __init__(self) -> None:
        self._stored = self._computed = 0
        self.expand = Tally("bytes of uniform constants, counting every use", MOST_EXPANDED_BYTES).add
        self.work = Tally("terms in sums over constants", MOST_FOLDING_WORK).add

    def store(self, size: int) -> None:
        self._stored += size
        check_limit("bytes of constants", self._stored, MOST_CONSTANT_BYTES)

    def compute(self, size: int, passing: int = 0) -> None:
        """`passing` bytes are held only meanwhile."""
        self._computed += size
        most = MOST_UNBACKED_BYTES + MOST_GROWTH * self._stored
        check_limit("bytes of computed constants", self._computed + passing, most)
