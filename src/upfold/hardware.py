"""The devices that upfold can run on."""

from dataclasses import dataclass

from upfold.backends.cpu import describe_device


@dataclass(frozen=True)
class Device:
    name: str  # what `device=` takes
    description: str


def devices() -> list[Device]:
    """Every device that layers and models can run on."""
    return [Device("cpu", describe_device())]
