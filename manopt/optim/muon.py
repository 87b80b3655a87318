"""Muon."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._inputs import flag
from ..steppers.muon import Adjustment, Muon
from ._options import Layout, decays_by_default, takes_layout
from .base import NonFinite, Params, RiemannianOptimizer


@dataclass(frozen=True)
class _WeightMuon(Muon):
    """With torch's factor for the weight's `matrix`, whose step so many `points` share."""

    _: KW_ONLY
    matrix: tuple[int, int] = (1, 1)
    points: int = 1

    def _gain(self, manifold: Manifold, rows: int, columns: int) -> float:
        # The direction of a matrix has the squared length min(rows, columns).
        share = min(self.matrix) / (self.points * min(rows, columns))
        return self._shape_factor(*self.matrix) * math.sqrt(share)


@decays_by_default
@takes_layout
def _muon(
    layout: Layout,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int | None,
    adjust_lr_fn: Adjustment,
    ns_bfloat16: bool,
    adjust_constrained: bool,
) -> Muon:
    constraint, columns = layout
    manifold, shape = constraint.manifold, constraint.manifold.shape
    given: Any = manifold, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
    adjusted = flag("adjust_constrained", adjust_constrained) and manifold._ambient_metric
    if adjusted and columns:
        matrix = shape[0], columns
    elif adjusted and len(shape) > 1 and all(shape):
        matrix = shape[0], math.prod(shape[1:])
        matrix = matrix[::-1] if constraint.layout == "rows" else matrix
    else:  # Rows that are points already share torch's default step, of squared length `rows`.
        return Muon(*given, ns_bfloat16=ns_bfloat16)
    return _WeightMuon(*given, ns_bfloat16=ns_bfloat16, matrix=matrix, points=columns or 1)


class RiemannianMuon(RiemannianOptimizer):
    """`torch.optim.Muon` for every parameter of a network: each steps as `manopt.Muon` does.

    A plain weight is one matrix: a filter bank is flattened after its first axis, and a bias is one
    column. Weight decay is decoupled, and is left out where all points have one norm.
    A constrained matrix under the surrounding metric gets the factor of `adjust_lr_fn` as a plain
    one does; with `adjust_constrained=False`, as in `manopt.Muon`. `ns_bfloat16=True` iterates in
    torch's precision. The other arguments that torch lacks are `RiemannianOptimizer`'s.
    """

    _rule = staticmethod(_muon)
    _telling = ("ns_steps",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int | None = 5,
        adjust_lr_fn: Adjustment = None,
        *,
        ns_bfloat16: bool = False,
        adjust_constrained: bool = True,
        maximize: bool = False,
        capturable: bool = False,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            _muon,
            lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            ns_bfloat16=ns_bfloat16,
            adjust_constrained=adjust_constrained,
            decoupled_weight_decay=True,
            maximize=maximize,
            capturable=capturable,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Options without this one are torch's, or else those of a release that left the factor out.
        for options in (state.get("defaults", {}), *state["param_groups"]):
            options.setdefault("adjust_constrained", "stabilize" not in options)
        super().__setstate__(state)
