"""Constraints on the weights of layers, which the optimizers of `manopt.optim` keep."""

from ._clip import clip_grad_norm_
from ._layers import constrain, orthogonal, unconstrain, unit_norm
from ._models import check, project_

__all__ = [
    "check",
    "clip_grad_norm_",
    "constrain",
    "orthogonal",
    "project_",
    "unconstrain",
    "unit_norm",
]
