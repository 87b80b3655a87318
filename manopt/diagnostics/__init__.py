"""Numerical checks of derivatives and of manifolds."""

from ._derivatives import check_gradient, check_hessian
from ._geometry import check_manifold
from .report import Report, Slope

__all__ = ["Report", "Slope", "check_gradient", "check_hessian", "check_manifold"]
