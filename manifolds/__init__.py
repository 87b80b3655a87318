"""Geometry. Nothing here imports from the rest of manopt."""

from .base import Manifold
from .cones import *  # noqa: F403
from .euclidean import Euclidean
from .frames.grassmann import Grassmann
from .frames.stiefel import Stiefel
from .geoopt import from_geoopt
from .groups import *  # noqa: F403
from .groups.orthogonal import Orthogonal, SpecialOrthogonal, Unitary
from .hyperbolic import *  # noqa: F403
from .low_rank import *  # noqa: F403
from .probability import *  # noqa: F403
from .product import Product
from .spheres.oblique import ComplexCircle, Oblique
from .spheres.sphere import Sphere

__all__ = [
    "ComplexCircle",
    "Euclidean",
    "Grassmann",
    "Manifold",
    "Oblique",
    "Orthogonal",
    "Product",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "Unitary",
    "from_geoopt",
]
