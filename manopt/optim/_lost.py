"""Noticing that a state was made under constraints which the model has lost."""

from typing import Any

from torch import Tensor

from ..steppers._geometry import GEOMETRY, text_of
from ._curvature import LOG_CURVATURE
from ._member import Member

_CURVATURE = type(LOG_CURVATURE.manifold).__name__
_CURE = (
    "Files of weights hold none, so after from_pretrained or load_state_dict constrain the model "
    "as before, for instance by manopt.nn.apply_constraints(model, spec) with the spec that "
    "manopt.nn.constraints gave. To train without constraints, do not load this state."
)


def refuse_lost(members: list[Member], state: dict[Tensor, Any]) -> None:
    """Raise for a weight that has no constraint, but had one when its state was made."""
    for member in members:
        # A weight with free blocks has an entry for each run of them.
        for key, entry in state.get(member.weight, {}).items() if not member.constraint else ():
            geometry = text_of(entry) if key.partition("[")[0] == GEOMETRY else ""
            if geometry.partition(",")[0] not in ("", "Euclidean", _CURVATURE):
                raise ValueError(
                    f"the state of {member.name} belongs to another manifold: it is for "
                    f"{geometry}, and the weight has no constraint. {_CURE}"
                )


def refuse_lost_curvature(loading: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """A curvature that `constrain` added is lost too, and torch only says that sizes differ."""
    stored, own = (sum(len(g["params"]) for g in a) for a in (loading["param_groups"], groups))
    geometries = (text_of(state.get(GEOMETRY)) for state in loading["state"].values())
    if stored > own and _CURVATURE in geometries:
        raise ValueError(
            f"state_dict is for {stored} parameters and the optimizer has {own}. One of those is a "
            f"learned Curvature, which the model lacks if it has no constraint. {_CURE}"
        )
