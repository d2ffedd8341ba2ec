"""ONNX Runtime's session, with upfold running the convolutions."""

import warnings
from typing import Any, get_args

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from upfold.backends.cpu import check_settings
from upfold.integrations.onnxruntime.accelerator import Accelerator
from upfold.runtime.arguments import choice
from upfold.runtime.explain import printable
from upfold.runtime.handover.program import log
from upfold.runtime.handover.region import Declined
from upfold.runtime.handover.reports import explain_parts
from upfold.support.errors import FallbackWarning
from upfold.support.types import Numerics, Precision


class _Patch:
    precision: Precision = "float32"  # of sessions that name none


class _StandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Where this class has taken the original's name, sessions made before that must still pass."""
        if cls is InferenceSession and onnxruntime.InferenceSession is cls:
            return isinstance(instance, Original)
        return super().__instancecheck__(instance)


class InferenceSession(Original, metaclass=_StandIn):  # type: ignore[misc]
    """A whole session of ONNX Runtime's answers for all that upfold cannot speed up, errors included."""

    # Names of its own are mangled, since subclasses are written for the original.
    __accelerator: Accelerator | None = None
    __refusal = ""

    def __init__(
        self, path_or_bytes: Any, *arguments: Any, precision: Precision | None = None, **keywords: Any
    ) -> None:
        check_settings()
        chosen = _Patch.precision if precision is None else precision
        self.__numerics = Numerics(precision=choice("precision", chosen, get_args(Precision)))
        super().__init__(path_or_bytes, *arguments, **keywords)
        self.__accelerate(keywords.get("disabled_optimizers"))

    @property
    def is_accelerated(self) -> bool:
        """Whether upfold runs any part of the model."""
        return self.__accelerator is not None

    def explain(self, input_feed: Any) -> str:
        """What runs where for these inputs, and why. It runs the model."""
        refusal = self.__refusal
        if accelerator := self.__accelerator:
            try:
                accelerator.check_feed(input_feed)
                return explain_parts(accelerator.program, input_feed)
            except Declined as declined:
                refusal = str(declined)
        return f"ONNX Runtime runs the whole model, because {refusal}."

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        failure = None
        if accelerator := self.__accelerator:
            try:
                return accelerator.run(output_names, input_feed, run_options)
            except Declined as refusal:
                accelerator.program.note(refusal)
            except Exception as error:
                failure = _cause(error)
        results = super().run(output_names, input_feed, run_options)
        # Only now is it plain that the fault was not the call's.
        if failure and self.__accelerator:
            self.__give_up(failure, stacklevel=3)
        return results

    def set_providers(self, *arguments: Any, **keywords: Any) -> None:
        super().set_providers(*arguments, **keywords)
        self.__accelerate(None)

    def __accelerate(self, disabled_optimizers: Any) -> None:
        self.__accelerator = None
        try:
            self.__accelerator = Accelerator(self, disabled_optimizers, self.__numerics)
        except Declined as refusal:
            self.__refusal = printable(str(refusal))
            log.info("ONNX Runtime runs the whole model, because %s", self.__refusal)
        except Exception as error:
            self.__give_up(_cause(error), stacklevel=4)

    def __give_up(self, cause: str, stacklevel: int) -> None:
        """The program must go on as it would without upfold."""
        self.__accelerator, self.__refusal = None, f"upfold failed with {cause}"
        message = f"ONNX Runtime runs this session from now on, because {self.__refusal}"
        warnings.warn(message, FallbackWarning, stacklevel)


def patch_onnxruntime(precision: Precision = "float32") -> None:
    """Makes `onnxruntime.InferenceSession` upfold's. Call it before modules import that name.

    Sessions that name no `precision` get this one.
    """
    _Patch.precision = choice("precision", precision, get_args(Precision))
    onnxruntime.InferenceSession = InferenceSession


def _cause(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}")
