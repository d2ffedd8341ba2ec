"""From a PyTorch module to a model."""

from typing import TYPE_CHECKING, Any

from upfold.api.model import Model
from upfold.runtime.arguments import check_target
from upfold.runtime.signature import Imported
from upfold.support.lazy import cached_property, importing
from upfold.support.types import Method, Numerics, Precision

if TYPE_CHECKING:
    from upfold.pieces.traced_splitter import Retrace, TracedSplitter


class ModuleModel(Model):
    """Its tiles can `retrace` the module. A pickle leaves that out, and so needs no PyTorch."""

    def __init__(
        self, imported: Imported, numerics: Numerics, device: str, retrace: "Retrace | None"
    ) -> None:
        super().__init__(imported, numerics, device)
        self._retrace = retrace

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_retrace": None}

    @cached_property
    def _splitter(self) -> "TracedSplitter":
        with importing("upfold.pieces.traced_splitter"):
            from upfold.pieces.network import Network
            from upfold.pieces.traced_splitter import TracedSplitter

        return TracedSplitter(Network(self._optimized.get(), self._numerics, self._device), self._retrace)


def from_torch(
    module: Any, *inputs: Any, method: Method = "auto", precision: Precision = "float32", device: str = "cpu"
) -> Model:
    """A model of a `torch.nn.Module`, with a copy of its weights. `inputs` are an example of its arguments.

    Sizes are free wherever the module allows. The other arguments are those of `load`.
    """
    numerics = Numerics(method, precision)
    check_target("channels_first", numerics, device)
    with importing("torch"):
        from upfold.frontends.torch.export import import_module, retracing

    imported = import_module(module, inputs)
    return ModuleModel(imported, numerics, device, retracing(module, inputs, imported))
