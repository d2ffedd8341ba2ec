"""Calls `torch.export`, and keeps it from fixing sizes that the module leaves free."""

import io
import logging
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_map, tree_map_only, tree_unflatten

from upfold.frontends.torch.export import spectra, stand_ins
from upfold.frontends.torch.export.disguise import plain_sizes
from upfold.frontends.torch.export.respelling import RESPELLINGS
from upfold.frontends.torch.operators import RECURRENT
from upfold.frontends.torch.traced import storage
from upfold.support.errors import Error

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"r{name}": lambda a, b, name=name: getattr(operator, name)(b, a) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "ceil": math.ceil,
    "floor": math.floor,
}
_READINGS: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "index": int, "item": lambda n: n}
_TAKE_AMOUNTS = {"pad", "getitem", "narrow", "view", "reshape"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_LOGGERS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")


class _FreeSizes(TorchFunctionMode):
    """Also follows arithmetic on `numbers`: some modules keep their strides and paddings in tensors."""

    def __init__(self, numbers: dict[Tensor, Any]) -> None:
        super().__init__()
        self._numbers = numbers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = spelling.strip("_")
        if name in RECURRENT and len(args) == 9 and isinstance(args[3], bool):  # a packed sequence has others
            return stand_ins.recurrent(name, *args)
        if spectra.is_complex_call(name, args):
            return spectra.call(function, args, kwargs)
        if name == "max_pool1d" and args and not isinstance(args[0].shape[-1], int):
            function = stand_ins.max_pool1d
        if name in RESPELLINGS:
            function = partial(RESPELLINGS[name], function)
        if not self._numbers:
            return function(*args, **kwargs)
        if name in _TAKE_AMOUNTS:
            return function(args[0], *tree_map(self._amount, args[1:]), **tree_map(self._amount, kwargs))
        terms = [self._numbers.get(x, x) if isinstance(x, Tensor) else x for x in args]
        if not terms or not isinstance(terms[0], _NUMBERS) or not any(isinstance(x, Tensor) for x in args):
            return function(*args, **kwargs)
        if name in _READINGS:
            return _READINGS[name](terms[0])
        result = function(*args, **kwargs)
        if name in _ARITHMETIC and not kwargs and all(isinstance(term, _NUMBERS) for term in terms):
            self._numbers[result] = _ARITHMETIC[name](*terms)
        elif name in ("to", "long") and result.dtype == torch.int64:
            self._numbers[result] = torch.sym_int(terms[0])  # type: ignore[no-untyped-call]
        elif name == "setitem" or (spelling.endswith("_") and result is args[0]):
            self._numbers.pop(args[0], None)
        return result

    def _amount(self, value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(self._amount, (value.start, value.stop, value.step)))
        number = (
            self._numbers.get(value) if isinstance(value, Tensor) and value.dtype == torch.int64 else None
        )
        return value if number is None else number


class _AssignedData(TorchFunctionMode):
    """Networks that merge their branches at each call set `weight.data`, which cannot be exported."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_data = getattr(function, "__self__", None) is Tensor.data
        if is_data and function.__name__ == "__set__":
            self._assigned[args[0]] = self._assigned.get(args[1], args[1])
            return None
        if self._assigned:
            args, kwargs = tree_map_only(Tensor, lambda x: self._assigned.get(x, x), (args, kwargs))
        return args[0].detach() if is_data else function(*args, **(kwargs or {}))


class _Flat(torch.nn.Module):
    """Takes and gives tensors alone, and notes the names of those that it gives."""

    def __init__(self, module: torch.nn.Module, arguments: tuple[Any, ...], names: list[str]) -> None:
        super().__init__()
        self.module, self._call = module, tree_flatten(arguments)
        self._note = names.append
        self._numbers = {
            name: int(x) for name, x in module.named_buffers() if x.dtype == torch.int64 and not x.ndim
        }

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        (leaves, structure), given = self._call, iter(tensors)
        arguments = tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
        numbers = {self.module.get_buffer(name): n for name, n in self._numbers.items()}
        buffers = dict(self.module.named_buffers())
        with _FreeSizes(numbers), _AssignedData(), plain_sizes():
            results = self.module(*arguments)
        for name, buffer in self.module.named_buffers():
            if storage(buffers.get(name, buffer)) != storage(buffer):
                buffers[name].zero_()  # which shows in the graph, as a new buffer would not
        outputs = named_tensors(results, "output")
        for name in outputs:
            self._note(name)
        if not outputs:
            raise Error(f"the module gives no tensor, but a {type(results).__name__}")
        return list(outputs.values())


def named_tensors(tree: Any, name: str) -> dict[str, Tensor]:
    """Those in nested tuples, lists and dicts. A dict's keys name its own."""
    found = {}
    for path, leaf in tree_flatten_with_path(tree)[0]:
        keys = [astuple(key)[0] for key in path]  # type: ignore[call-overload]
        if isinstance(leaf, spectra.Complex):
            raise Error("the module gives a complex tensor: return torch.view_as_real of it")
        if isinstance(leaf, Tensor):
            found["_".join(map(str, keys if keys and isinstance(keys[0], str) else [name, *keys]))] = leaf
    return found


@contextmanager
def _quiet() -> Iterator[None]:
    """A failure prints half a graph and logs its traceback, although the next try may succeed."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    with (
        ExitStack() as stack,
        # It warns of the attributes that recurrent layers and detectors set, which need not last.
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
    ):
        for log in map(logging.getLogger, _LOGGERS):
            log.addFilter(drop)
            stack.callback(log.removeFilter, drop)
        yield


def export(
    module: torch.nn.Module, arguments: tuple[Any, ...], tensors: Sequence[Tensor], free: slice
) -> tuple[ExportedProgram, list[str]]:
    """With the names of the outputs. `tensors` replace those in `arguments`, and may have `free` axes."""
    names: list[str] = []
    shapes = ([{axis: Dim.AUTO for axis in range(x.ndim)[free] if x.shape[axis] > 1} for x in tensors],)
    with (
        torch.no_grad(),
        # Or it would take for granted that no free size is 1, and not note where the module asks.
        symbolic_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _quiet(),
    ):
        flat = _Flat(module, arguments, names)
        program = torch.export.export(flat, (list(tensors),), dynamic_shapes=shapes, strict=False)
    return program, names
