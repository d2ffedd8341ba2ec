"""How much an activation magnifies the rounding errors of the sums before it."""

import numpy as np

from upfold.ir.expr.core import Expr
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.conv import Filter


def sensitivity(activation: Expr, conv: Filter) -> int:
    """The factor on the relative error of sums over inputs of unit variance.

    An activation that saturates keeps the errors of the small sums, but not the norm of the large ones.
    """
    spread = np.sqrt(np.square(conv.weight, dtype=np.float64).sum() / conv.out_channels)
    if not 1 < spread < 1e6:
        return 1
    scores, step = np.linspace(-4, 4, 4001, retstep=True)
    values = evaluate(activation, [(scores * spread).astype(np.float32)]).astype(np.float64)
    density = np.exp(-(scores**2) / 2)
    with np.errstate(all="ignore"):
        ratio = np.sqrt((np.gradient(values, step) ** 2 * density).sum() / (values**2 * density).sum())
    return max(round(ratio), 1) if np.isfinite(ratio) else 1
