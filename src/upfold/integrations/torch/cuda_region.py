"""A region that runs on a CUDA device, on PyTorch's current stream and in its allocator's memory."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from upfold.backends.gpu.drivers.cuda.arrays import PyTorch, library_on
from upfold.backends.gpu.drivers.cuda.devices import using_driver
from upfold.backends.gpu.drivers.cuda.memory import is_capturing
from upfold.backends.gpu.drivers.cuda.program import Program
from upfold.frontends.gain import Host
from upfold.frontends.torch.operators import RECURRENT
from upfold.frontends.torch.traced import half_type, operator_name, results
from upfold.integrations.torch.cuda_contents import CudaContents
from upfold.integrations.torch.prepared import Prepared
from upfold.integrations.torch.region import Region
from upfold.integrations.torch.tensors import Output
from upfold.integrations.torch.weights import is_module_state
from upfold.ir.graph import Graph
from upfold.support.lazy import cached_property
from upfold.support.recent import Recent
from upfold.support.types import Numerics

_MOST_GUESSES = 1024  # one for each instance of a block that is compiled by itself


class CudaRegion(Region):
    """Learning what the weights hold means waiting for the stream's earlier work.

    So that the device does not idle meanwhile, a call first starts the program that the same tensors had last
    time. If they have changed, its results are dropped.
    """

    @staticmethod
    def host() -> Host:
        """Rough times on an H100, where a small network's are those of its launches."""
        return Host(hand_over=60e-6, element=2e-12, call=6e-6, conv_call=15e-6, watching=1e-12, product=5e-15)

    def _watch(self, weights: list[Node]) -> list[Node]:
        self._library: PyTorch = library_on(PyTorch, self._device.index)
        self._contents = CudaContents(weights, self._library.device)
        self._guesses: Recent[Hashable] = Recent(_MOST_GUESSES)
        return self._contents.nodes

    def _run(self, values: Sequence[Any]) -> Sequence[torch.Tensor]:
        using_driver.check()
        if is_capturing(stream := self._library.current_stream()):
            return self._capture(values)
        place, await_contents = self._contents.start(values[self._watched], stream)
        options = self._options(values)
        guess = self._prepared.peek((self._guesses.peek(place), options))
        early = guess and self._launch(guess, values, only_if_ready=True)
        if (contents := await_contents()) != self._guesses.peek(place):
            self._guesses.put(place, contents)
        prepared = self._prepare((contents, options), values)
        return early if early and prepared is guess else self._run_or_refuse(prepared, values)

    def _capture(self, values: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Replays read the weights as they are packed now. Packing anew would copy them to the host."""
        if not self._has_only_module_state:
            return self._refuse("a CUDA graph, with weights that each replay may compute or be given", values)
        await_contents = self._contents.start(values[self._watched], None)[1]
        return self._run_or_refuse(self._prepared.peek((await_contents(), self._options(values))), values)

    @cached_property
    def _has_only_module_state(self) -> bool:
        return all(map(is_module_state, self._contents.nodes))

    def _state(self, values: Sequence[Any]) -> Hashable:
        await_contents = self._contents.start(values[self._watched], self._library.current_stream())[1]
        return await_contents(), self._options(values)

    def _options(self, values: Sequence[Any]) -> Hashable:
        """Dynamo guards only one of the switches for TF32."""
        return values[self._settings], tuple([switch.fp32_precision for switch in self._switches])

    @cached_property
    def _switches(self) -> dict[Any, list[str]]:
        """The names of the products that each of PyTorch's switches for TF32 rules."""
        switches: dict[Any, list[str]] = {}
        for node in self._stretch.products if self._follows_switches else ():
            switches.setdefault(_switch_of(node), []).append(node.name)
        return switches

    @property
    def _follows_switches(self) -> bool:
        return self._stretch.product_type == torch.float32 and "precision" not in self._given_options

    def _program(self, graph: Graph) -> Program:
        return Program(graph, self._numerics_now(), self._device.index)

    def _numerics_now(self) -> Numerics:
        if self._stretch.product_type in (torch.float16, torch.bfloat16):
            wide = [
                n for n in self._stretch.converted if not half_type(n) and results(n)[0].is_floating_point()
            ]
            return self._numerics._replace(in_float32=frozenset(node.name for node in wide))
        strict = [names for switch, names in self._switches.items() if switch.fp32_precision != "tf32"]
        if len(strict) == len(self._switches):
            return self._numerics
        in_float32 = frozenset(name for names in strict for name in names)
        return self._numerics._replace(precision="tfloat32", in_float32=in_float32)

    def _run_prepared(self, prepared: Prepared, values: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self._launch(prepared, values, only_if_ready=False)

    def _launch(self, prepared: Prepared, values: Sequence[Any], only_if_ready: bool) -> list[torch.Tensor]:
        """`only_if_ready`, it does nothing that could fail for the wrong weights."""
        program, library = cast(Program, prepared.program), self._library
        key = self._shapes(values), tuple(map(int, values[self._parameters]))
        plan = program.known_plan(*key) if only_if_ready else program.plan(*key)
        if plan is None or (only_if_ready and plan.checks):
            return []
        inputs = [it.on_device(value, self._device) for it, value in zip(self._inputs, values, strict=False)]
        _owner, block = library.allocate(plan.block_bytes)
        outputs = [library.new_tensor(*it) for it in map(Output.description, self._results, plan.shapes)]
        plan.run([x.data_ptr() for x in (*inputs, *outputs)], library.current_stream(), block)
        return outputs


def _switch_of(node: Node) -> Any:
    backends: Any = torch.backends
    if (name := operator_name(node)) in RECURRENT:
        return backends.cudnn.rnn
    return backends.cudnn.conv if "conv" in name else backends.cuda.matmul
