"""Constraints on the weights of layers, and layers on hyperbolic space and on SPD matrices."""

from ._averaging import multi_avg_fn
from ._clip import clip_grad_norm_
from ._hyperbolic import (
    FromHyperbolic,
    HyperbolicEmbedding,
    HyperbolicLinear,
    HyperbolicLogits,
    ToHyperbolic,
)
from ._layers import constrain, orthogonal, unconstrain, unit_norm
from ._models import check, project_
from ._spd import BiMap, LogEig, ReEig, SPDBatchNorm
from ._spec import apply_constraints, constraints

__all__ = [
    "BiMap",
    "FromHyperbolic",
    "HyperbolicEmbedding",
    "HyperbolicLinear",
    "HyperbolicLogits",
    "LogEig",
    "ReEig",
    "SPDBatchNorm",
    "ToHyperbolic",
    "apply_constraints",
    "check",
    "clip_grad_norm_",
    "constrain",
    "constraints",
    "multi_avg_fn",
    "orthogonal",
    "project_",
    "unconstrain",
    "unit_norm",
]
