"""What an operator takes in each version of the specification."""

from functools import cache

from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.support.lazy import importing

OLDEST_OPSET = 7  # broadcasting had other rules before
NEWEST_OPSET = 29  # the last that the converters were compared with

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# From this opset on, these attributes are inputs. Before it, the operator has a single input.
_MOVED_TO_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS},
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
}


def check_version(node: SourceNode, opset: int) -> None:
    if node.op_type != node.proto.op_type:  # another domain's, whose operators have one version each
        return
    if not opset:
        raise Unsupported("no opset declared")
    if opset < OLDEST_OPSET:
        raise Unsupported(f"opset {opset}, where the oldest read is {OLDEST_OPSET}")
    if opset > NEWEST_OPSET and not _is_unchanged(node.op_type, opset):
        raise Unsupported(f"opset {opset}, where the newest known is {NEWEST_OPSET}")


def check_form(node: SourceNode, opset: int, most_inputs: int | None) -> None:
    """Refuses inputs and attributes that belong to another version, and would be passed over."""
    misplaced: list[str] = []
    if node.op_type in _MOVED_TO_INPUTS:
        since, moved = _MOVED_TO_INPUTS[node.op_type]
        if opset < since:
            most_inputs = 1
        else:
            misplaced = [name for name in moved if name in node.attributes]
    elif node.op_type == "Resize" and opset < 11:
        most_inputs, misplaced = 2, [name for name in node.attributes if name != "mode"]
    if misplaced:
        raise Malformed(f"in opset {opset}, {node.op_type} has no attributes {misplaced}")
    if most_inputs is not None and any(node.proto.input[most_inputs:]):
        raise Malformed(
            f"in opset {opset}, {node.op_type} takes at most {most_inputs} inputs, got {len(node.inputs)}"
        )


@cache
def _is_unchanged(op_type: str, opset: int) -> bool:
    """Whether the installed onnx package knows the opset, and the operator has no new version in it."""
    with importing("onnx"):
        from onnx import defs

    return (
        opset <= defs.onnx_opset_version() and defs.get_schema(op_type, opset).since_version <= NEWEST_OPSET
    )
