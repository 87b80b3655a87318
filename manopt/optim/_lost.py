"""Noticing that a state was made under constraints which the model has lost."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._shards import local, whole
from ..manifolds._host import has_values, is_capturing
from ..manifolds._inputs import HALF, tolerance
from ..steppers._marks import mark_of
from ._curvature import LOG_CURVATURE
from ._member import Member

_MOMENTA = ("exp_avg", "momentum_buffer", "grad_avg", "first_moment", "velocity")
_CURVATURE = type(LOG_CURVATURE.manifold).__name__
_CURE = (
    "Files of weights hold none, so after from_pretrained or load_state_dict constrain the model "
    "as before, for instance by manopt.nn.apply_constraints(model, spec) with the spec that "
    "manopt.nn.constraints gave. To train without constraints, do not load this state."
)


def refuse_lost(members: list[Member], state: dict[Tensor, Any]) -> None:
    """Raise for a weight that has no constraint, but had one when its state was made; or warn."""
    for member in members:
        # A weight with free blocks has a count for each run of them.
        marks = filter(None, map(mark_of, state.get(member.weight, {}).values()))
        flat = ("Euclidean", _CURVATURE)
        geometry = next((own for own in marks if own.partition(",")[0] not in flat), None)
        if geometry and member.constraint is None:
            raise ValueError(
                f"the state of {member.name} belongs to another manifold: it is for {geometry}, "
                f"and the weight has no constraint. {_CURE}"
            )
    for member in members:
        if member.constraint is None and _was_constrained(member, state.get(member.weight, {})):
            warnings.warn(
                f"{member.name} has no constraint, but its loaded state is that of a run which "
                f"kept its rows or columns at one length. {_CURE}",
                stacklevel=2,
            )
            return


def _was_constrained(member: Member, state: dict[str, Any]) -> bool:
    """The evidence that is left where a state has no note of its geometry, or a stale one.

    On spheres and frames the rows or the columns have one length, and each is perpendicular to its
    momentum. Free steps would have changed those lengths. It is no proof, so it only warns.
    """
    x = state.get("master", member.weight)
    slots = (state[key] for key in _MOMENTA if isinstance(state.get(key), Tensor))
    v = next((a for a in slots if a.shape == x.shape and a.layout == torch.strided), None)
    # Under a constraint a half-precision weight has a master. Its own digits would prove little.
    if v is None or x.ndim < 2 or x.dtype in HALF or not x.numel():
        return False
    if not has_values(local(x)) or is_capturing(x):
        return False
    x, v, limit = x.detach(), v.to(x), tolerance(x.dtype)
    for axes in (tuple(range(1, x.ndim)), (0,)):
        squares = whole((x.conj() * x).real.sum(axes))
        if squares.numel() > 1 and 0 < (1 - limit) * squares.max() <= squares.min():
            along, size = (whole((a.conj() * v).real.sum(axes)) for a in (x, v))
            if size.any() and along.square().sum() <= limit**2 * (squares * size).sum():
                return True
            # On square matrices the momentum may be kept as a skew matrix.
            if size.any() and x.shape == x.mT.shape and _is_skew(whole(v), limit):
                return True
    return False


def _is_skew(v: Tensor, limit: float) -> bool:
    return bool((v + v.mH).abs().max() <= limit * v.abs().max())


def refuse_lost_curvature(loading: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """A curvature that `constrain` added is lost too, and torch only says that sizes differ."""
    stored, own = (sum(len(g["params"]) for g in a) for a in (loading["param_groups"], groups))
    marks = (mark_of(state.get("step")) for state in loading["state"].values())
    if stored > own and _CURVATURE in marks:
        raise ValueError(
            f"state_dict is for {stored} parameters and the optimizer has {own}. One of those is a "
            f"learned Curvature, which the model lacks if it has no constraint. {_CURE}"
        )
