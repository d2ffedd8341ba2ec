"""Converts an exported module, with its weights as they are now."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from upfold.frontends.torch import traced
from upfold.frontends.torch.export import ways
from upfold.frontends.torch.export.functional import Functional, aten_name, writes
from upfold.frontends.torch.export.tracing import export, named_tensors
from upfold.frontends.torch.operators import convert, respell
from upfold.frontends.torch.traced import DTYPES, HALVES, example, is_tensor
from upfold.frontends.torch.translation import Translation
from upfold.ir.values import Value
from upfold.runtime.signature import Imported, TensorInfo
from upfold.support.errors import Error, Unsupported
from upfold.support.native_threads import awaited_by_forks

_log = logging.getLogger("upfold.torch")
_tracing = awaited_by_forks()  # a trace patches PyTorch's classes for the whole process
_TYPES = [dtype for dtype in DTYPES if dtype not in HALVES]


def import_module(module: torch.nn.Module, arguments: tuple[Any, ...]) -> Imported:
    """Arguments that are not tensors or arrays become constants."""
    with _tracing:
        return _import(module, arguments)


def _import(module: torch.nn.Module, arguments: tuple[Any, ...]) -> Imported:
    if not isinstance(module, torch.nn.Module):
        raise Error(f"module must be a torch.nn.Module, got a {type(module).__name__}")
    arguments = tree_map_only((np.ndarray, torch.Tensor), _plain, arguments)
    inputs, state = _named_inputs(module, arguments), [*module.parameters(), *module.buffers()]
    for name, x in [*inputs.items(), *module.named_parameters()]:
        if x.dtype not in DTYPES:
            raise Error(f"{name!r} is of {x.dtype}, but upfold takes {', '.join(map(str, DTYPES))}")
    if any(x.dtype in HALVES or x.device.type != "cpu" for x in state):
        module = copy_of(module).to("cpu", torch.float32)
    given = list(inputs.values())
    # PyTorch would take a size of 1 for one that broadcasts, or that `squeeze` drops.
    pairs = [torch.cat([x, x]) if x.ndim > 1 and len(x) == 1 else x for x in given]
    batches = [pairs, given] if any(x is not y for x, y in zip(pairs, given, strict=True)) else [given]
    # Features lie along the last axis, and may be free where no layer has weights for them.
    for free, tensors in product((slice(None), slice(-1)), batches):
        try:
            imported = _convert(*export(module, arguments, tensors, free), list(inputs))
            _check_takes(imported, given)
        except Exception as error:  # the module's own code may raise anything
            _log.info("more of the module's sizes must be fixed: %s", reason := error)
        else:
            return imported
    try:
        exported = export(module, arguments, given, free=slice(0))
    except Error:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise Error(f"torch.export cannot trace the module: {cause}") from error
    try:
        imported = _convert(*exported, list(inputs))
    except Unsupported as refusal:
        hint = ". The module is in training mode: call its eval()" if module.training else ""
        raise Error(f"upfold cannot run the module: {refusal}{hint}") from None
    _log.warning("the model takes only the sizes of the example. With free ones: %s", reason)
    return imported


def copy_of(module: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` alone refuses attributes computed from parameters, as `weight_norm` leaves them."""
    attributes = [x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
    return deepcopy(module, {id(x): x.detach().clone() for x in attributes if not x.is_leaf})


def _plain(value: Any) -> torch.Tensor:
    """A contiguous copy on the CPU, with floats in float32."""
    x = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    return x.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _named_inputs(module: torch.nn.Module, arguments: tuple[Any, ...]) -> dict[str, torch.Tensor]:
    try:
        bound = inspect.signature(module.forward).bind(*arguments)
    except TypeError as error:
        raise Error(f"the module does not take these example inputs: {error}") from None
    if not (inputs := named_tensors(dict(bound.arguments), "input")):
        raise Error("from_torch needs an example of each input, as a tensor or an array")
    return inputs


def _check_takes(imported: Imported, tensors: Sequence[torch.Tensor]) -> None:
    shapes = [tuple(x.shape) for x in tensors]
    if not all(map(TensorInfo.fits, imported.inputs, shapes)):
        raise Error("the module fixes the batch")
    imported.graph.signature.bind(shapes)


def _convert(program: ExportedProgram, output_names: Sequence[str], input_names: Sequence[str]) -> Imported:
    functional, known, inputs, starts = Functional(), dict[Node, Any](), list[Node](), []
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target is None:
            inputs.append(start := functional.graph.placeholder(input_names[len(inputs)]))
        else:  # as a call, so that even an embedding's table is a constant
            start = functional.graph.create_node("call_function", torch.clone, name=node.name)
            known[start] = stored[spec.target]
            start.meta["place"] = spec.target.removeprefix("module.")
        start.meta["example_value"] = node.meta["val"]
        starts.append(start)
    outputs = list(map(functional.read, functional.run(program.graph_module, starts)))
    nodes = _needed(list(functional.graph.nodes), outputs)
    functional.graph.output(outputs)
    buffers = {
        starts[i] for i, spec in enumerate(program.graph_signature.input_specs) if spec.kind.name == "BUFFER"
    }
    for buffer in buffers.intersection(functional.changed, nodes):
        raise Unsupported(
            f"each call changes the buffer {buffer.meta['place']!r}, so pass that state as an input"
        )

    def weight(node: Node) -> Any:
        value = known[node].detach()
        return np.array((value.float() if value.dtype in HALVES else value).numpy(), order="C")

    translation = Translation(functional.graph, known, weight)
    values = [translation.declare(node, name) for node, name in zip(inputs, input_names, strict=True)]
    own, pytorchs = ways.guards(translation, example(inputs[0]).fake_mode.shape_env)
    ways.require(translation, [*own, *ways.squeezes(translation, functional.graph)])
    ways.require(translation, ways.copies(translation, functional.sharing))
    for node in nodes:
        if node.op != "placeholder" and node not in known:
            _add(translation, node, known)
    ways.require(translation, pytorchs)  # last, so that what an operator refuses does not count as a branch
    if any(example(y).dtype not in _TYPES for y in outputs):
        raise Unsupported("its outputs must be in float32 or an integer type")
    graph = translation.builder.graph(list(map(translation.tensor, outputs)))
    infos = [_info(name, x) for name, x in zip(input_names, values, strict=True)]
    return Imported(graph, infos, list(map(_info, output_names, graph.outputs)))


def _add(translation: Translation, node: Node, known: dict[Node, Any]) -> None:
    """PyTorch works out what follows from weights and fixed sizes alone."""
    if _follows_from(node, known):
        given: Any = map_arg((node.args, node.kwargs), lambda x: known.get(x, traced.formula(x)))
        arguments, keywords = given
        with torch.no_grad():
            first = [x.clone() if writes(node) else x for x in arguments[:1]]
            known[node] = traced.call(node, [*first, *arguments[1:]], keywords)
        for user in list(node.users) if aten_name(node) == "item" else ():
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: known[x] if x is node else x)
        return
    place, target = node.meta["place"], node.target
    respell(node)
    node.name = f"{place}/{node.name}" if place else node.name
    try:
        convert(translation, node)
    except Unsupported as reason:
        raise Unsupported(f"at node {node.name!r} ({target}): {reason}") from None


def _follows_from(node: Node, known: Mapping[Node, Any]) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_plain = getattr(node.target, "namespace", "aten") == "aten" and not is_random
    return is_plain and all(x in known or isinstance(traced.formula(x), int) for x in node.all_input_nodes)


def _needed(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """Without those that make sizes, which are read from the trace's formulas."""
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(x for x in node.all_input_nodes if not _is_size(x))
    return [node for node in nodes if node in needed]


def _is_size(node: Node) -> bool:
    return not (is_tensor(node) or isinstance(example(node), list | tuple) or aten_name(node) == "item")


def _info(name: str, value: Value) -> TensorInfo:
    return TensorInfo(
        name, tuple([n if isinstance(n, int) else None for n in value.shape]), np.dtype(value.dtype)
    )
