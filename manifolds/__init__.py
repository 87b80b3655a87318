"""Geometry. Nothing here imports from the rest of manopt."""

from .base import Manifold
from .euclidean import Euclidean
from .frames.grassmann import Grassmann
from .frames.orthogonal import Orthogonal, SpecialOrthogonal, Unitary
from .frames.stiefel import Stiefel
from .geoopt import from_geoopt
from .oblique import ComplexCircle, Oblique
from .product import Product
from .sphere import Sphere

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
