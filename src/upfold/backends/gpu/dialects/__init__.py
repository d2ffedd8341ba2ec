"""The functions that every kernel may call, as each kind of device spells them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    functions: str
    # Functions for tensor cores and for copies to local memory that pass the registers by.
    tensor_functions: str = ""

    @property
    def has_tensor_cores(self) -> bool:
        return bool(self.tensor_functions)
