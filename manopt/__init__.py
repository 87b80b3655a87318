"""Optimization on Riemannian manifolds, built on PyTorch."""

from . import manifolds, nn, optim, schedules
from ._checkpoint import load, save
from ._errors import NonFiniteError
from ._gradient import gradient
from .diagnostics import check_gradient, check_hessian, check_manifold
from .manifolds import (
    ComplexCircle,
    Euclidean,
    Grassmann,
    Manifold,
    Oblique,
    Orthogonal,
    Product,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Unitary,
    from_geoopt,
)
from .manifolds.cones import *  # noqa: F403
from .manifolds.groups import *  # noqa: F403
from .manifolds.hyperbolic import *  # noqa: F403
from .manifolds.low_rank import *  # noqa: F403
from .manifolds.probability import *  # noqa: F403
from .solvers import Result, Status, minimize
from .steppers import Adam, GradientDescent, Momentum, RMSProp, Stepper

__version__ = "0.1.0"

__all__ = [
    "Adam",
    "ComplexCircle",
    "Euclidean",
    "GradientDescent",
    "Grassmann",
    "Manifold",
    "Momentum",
    "NonFiniteError",
    "Oblique",
    "Orthogonal",
    "Product",
    "RMSProp",
    "Result",
    "SpecialOrthogonal",
    "Sphere",
    "Status",
    "Stepper",
    "Stiefel",
    "Unitary",
    "check_gradient",
    "check_hessian",
    "check_manifold",
    "from_geoopt",
    "gradient",
    "load",
    "manifolds",
    "minimize",
    "nn",
    "optim",
    "save",
    "schedules",
]
