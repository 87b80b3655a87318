"""Optimization on Riemannian manifolds, built on PyTorch."""

from . import _compat, _hooks, losses, manifolds, nn, optim, penalties, plot, schedules
from ._about import show_config
from ._checkpoint import load, save
from ._errors import NonFiniteError
from ._gradient import gradient
from ._kernels import _recipes
from ._recorder import Recorder
from .diagnostics import check_gradient, check_hessian, check_manifold
from .manifolds import (
    SPD,
    ComplexCircle,
    Curvature,
    DoublyStochastic,
    Elliptope,
    Euclidean,
    FixedRank,
    Flag,
    Grassmann,
    KendallShape,
    Lorentz,
    Manifold,
    Oblique,
    Orthogonal,
    PoincareBall,
    Positive,
    Product,
    PSDFixedRank,
    Simplex,
    SkewSymmetric,
    SpecialEuclidean,
    SpecialOrthogonal,
    SpecialUnitary,
    Spectrahedron,
    Sphere,
    Stiefel,
    Symmetric,
    Tucker,
    Unitary,
    from_geoopt,
)
from .samplers import sample
from .solvers import (
    Problem,
    Residuals,
    Result,
    Solver,
    Status,
    hessian_spectrum,
    least_squares,
    minimize,
)
from .steppers import Adam, GradientDescent, Langevin, Momentum, Muon, RMSProp, Slot, Stepper

_compat.restore_names()
_recipes.register()
_hooks.install_with_first_constraint()

__version__ = "0.1.0"

__all__ = [
    "SPD",
    "Adam",
    "ComplexCircle",
    "Curvature",
    "DoublyStochastic",
    "Elliptope",
    "Euclidean",
    "FixedRank",
    "Flag",
    "GradientDescent",
    "Grassmann",
    "KendallShape",
    "Langevin",
    "Lorentz",
    "Manifold",
    "Momentum",
    "Muon",
    "NonFiniteError",
    "Oblique",
    "Orthogonal",
    "PSDFixedRank",
    "PoincareBall",
    "Positive",
    "Problem",
    "Product",
    "RMSProp",
    "Recorder",
    "Residuals",
    "Result",
    "Simplex",
    "SkewSymmetric",
    "Slot",
    "Solver",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Spectrahedron",
    "Sphere",
    "Status",
    "Stepper",
    "Stiefel",
    "Symmetric",
    "Tucker",
    "Unitary",
    "check_gradient",
    "check_hessian",
    "check_manifold",
    "from_geoopt",
    "gradient",
    "hessian_spectrum",
    "least_squares",
    "load",
    "losses",
    "manifolds",
    "minimize",
    "nn",
    "optim",
    "penalties",
    "plot",
    "sample",
    "save",
    "schedules",
    "show_config",
]
