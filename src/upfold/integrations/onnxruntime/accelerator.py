"""upfold's side of a stand-in session: which models and calls it takes."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from upfold.backends.checkpoints import at_checkpoints
from upfold.backends.cpu import get_num_threads, rest_workers
from upfold.backends.cpu.execution.threads import MAX_THREADS
from upfold.frontends.onnx.cut import Cut, cut_graph
from upfold.frontends.onnx.file import ModelFile, read_model
from upfold.frontends.onnx.inference import expanded_nodes
from upfold.frontends.onnx.mixed.partition import CONVOLUTIONS
from upfold.frontends.onnx.mixed.program import NO_CONVOLUTION, mixed_program
from upfold.frontends.onnx.mixed.randomness import is_random, is_seeded
from upfold.frontends.onnx.schema import NodeProto
from upfold.frontends.onnx.signature import declared_types, describe_value
from upfold.frontends.refusals import Malformed
from upfold.integrations.onnxruntime.options import (
    limits_spinning,
    replaces_weights,
    unobeyed_run_setting,
    unobeyed_setting,
)
from upfold.runtime.handover.host import HostError, HostSettings
from upfold.runtime.handover.program import MixedProgram, Settings
from upfold.runtime.handover.region import Declined
from upfold.support.errors import Error
from upfold.support.limits import OverLimit
from upfold.support.types import Numerics

# Azure's only runs operators of its own, and is among the defaults.
_PROCESSOR_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}


class Accelerator:
    """Raises `Declined` for what the whole session is to run. It keeps no reference to `session`."""

    def __init__(self, session: Any, disabled_optimizers: Any, numerics: Numerics) -> None:
        core, options = session._sess, Original.get_session_options(session)
        if others := set(Original.get_providers(session)) - _PROCESSOR_PROVIDERS:
            raise Declined(f"the session has the provider {min(others)}")
        if setting := unobeyed_setting(options):
            raise Declined(f"the options set {setting}")
        file, cut, nodes = _read(session._model_path or session._model_bytes)
        if not any(node.op_type in CONVOLUTIONS for node in cut.nodes):
            raise Declined(NO_CONVOLUTION)
        if any(is_random(node) and is_seeded(node) for node in nodes):
            raise Declined("only one session can keep the sequence of a random node with a seed")
        if (given := session._sess_options_initial) and replaces_weights(given, file.model, cut):
            raise Declined("the options hold weights")

        threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS) or None
        # The core makes a new copy of its options each time.
        host = HostSettings(threads or get_num_threads(), lambda: core.session_options, disabled_optimizers)
        repeatable, keeps_memory = options.use_deterministic_compute, options.enable_cpu_mem_arena
        self.program = _program(file, cut, Settings(host, numerics, "cpu", threads, repeatable, keeps_memory))
        # Its shapes have the free dimensions' overrides.
        shapes = {value.name: tuple(value.shape) for value in Original.get_inputs(session)}
        infos = [describe_value(*item) for item in declared_types(file.model.graph, cut.inputs).items()]
        self._inputs = {info.name: replace(info, shape=shapes[info.name]) for info in infos}
        self._outputs = set(cut.outputs)
        self._can_adapt = bool(Original.get_overridable_initializers(session))
        self._spins = not limits_spinning(options)

    def run(self, output_names: Any, feed: Any, run_options: Any) -> list[Any]:
        names = output_names or self.program.outputs
        if not isinstance(names, list | tuple) or not all(
            isinstance(n, str) and n in self._outputs for n in names
        ):
            raise Declined("the outputs asked for are not the model's")
        self.check_feed(feed)
        try:
            results = self.program.run(feed) if run_options is None else self._run_with(feed, run_options)
        finally:
            if not self._spins:
                rest_workers()
        return [results[name] for name in names]

    def check_feed(self, feed: Any) -> None:
        if not (
            isinstance(feed, dict)
            and feed.keys() == self._inputs.keys()
            and all(
                isinstance(value := feed[name], np.ndarray)
                and value.dtype == info.dtype
                and info.fits(value.shape)
                for name, info in self._inputs.items()
            )
        ):
            raise Declined("the inputs are not just NumPy arrays of the declared types and shapes")

    def _run_with(self, feed: Any, run_options: Any) -> dict[str, Any]:
        if not isinstance(run_options, onnxruntime.RunOptions) or self._can_adapt:
            raise Declined("the run options may hold adapters, which replace weights")
        if setting := unobeyed_run_setting(run_options):
            raise Declined(f"the run options set {setting}")

        def check() -> None:
            if run_options.terminate:
                raise Declined("the run was terminated")

        check()
        with at_checkpoints(check):
            try:
                return self.program.run(feed, run_options)
            except HostError:
                check()
                raise


def _read(source: Any) -> tuple[ModelFile, Cut, list[NodeProto]]:
    if not isinstance(source, bytes) and not os.path.isfile(source):
        raise Declined("a pipe cannot be read twice")
    try:
        file = replace(read_model(source), like_onnxruntime=True)
        cut = cut_graph(file.model.graph, None, None)
        return file, cut, expanded_nodes(file.model, [node.proto for node in cut.nodes])
    except Error as error:
        raise Declined(f"upfold refuses the file: {error}") from None


def _program(file: ModelFile, cut: Cut, settings: Settings) -> MixedProgram:
    try:
        program = mixed_program(file, cut, settings)
    except (Malformed, OverLimit) as error:
        raise Declined(f"upfold refuses the file: {error}") from None
    except HostError as error:
        # Copies of the options lack the libraries that were registered.
        if "is not a registered function/op" in str(error):
            raise Declined("the model has custom operators") from None
        raise
    if not program.steps:
        raise Declined(program.why_no_steps)
    return program
