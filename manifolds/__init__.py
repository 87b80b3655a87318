"""Geometry. Nothing here imports from the rest of manopt."""

from .base import Manifold
from .cones.positive import Positive
from .cones.spd import SPD
from .cones.symmetric import SkewSymmetric, Symmetric
from .euclidean import Euclidean
from .frames.flag import Flag
from .frames.grassmann import Grassmann
from .frames.stiefel import Stiefel
from .geoopt import from_geoopt
from .groups.orthogonal import Orthogonal, SpecialOrthogonal, Unitary
from .groups.special_euclidean import SpecialEuclidean
from .groups.special_unitary import SpecialUnitary
from .hyperbolic.curvature import Curvature
from .hyperbolic.models import Lorentz, PoincareBall
from .low_rank.fixed_rank import FixedRank
from .low_rank.psd import Elliptope, PSDFixedRank, Spectrahedron
from .low_rank.tucker import Tucker
from .probability.doubly_stochastic import DoublyStochastic
from .probability.simplex import Simplex
from .product import Product
from .spheres.kendall import KendallShape
from .spheres.oblique import ComplexCircle, Oblique
from .spheres.sphere import Sphere

__all__ = [
    "SPD",
    "ComplexCircle",
    "Curvature",
    "DoublyStochastic",
    "Elliptope",
    "Euclidean",
    "FixedRank",
    "Flag",
    "Grassmann",
    "KendallShape",
    "Lorentz",
    "Manifold",
    "Oblique",
    "Orthogonal",
    "PSDFixedRank",
    "PoincareBall",
    "Positive",
    "Product",
    "Simplex",
    "SkewSymmetric",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Spectrahedron",
    "Sphere",
    "Stiefel",
    "Symmetric",
    "Tucker",
    "Unitary",
    "from_geoopt",
]
