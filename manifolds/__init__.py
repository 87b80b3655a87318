"""Geometry. Nothing here imports from the rest of manopt."""

from .base import Manifold
from .euclidean import Euclidean
from .frames.grassmann import Grassmann
from .frames.orthogonal import Orthogonal, SpecialOrthogonal
from .frames.stiefel import Stiefel
from .geoopt import from_geoopt
from .product import Product
from .sphere import Sphere

__all__ = [
    "Euclidean",
    "Grassmann",
    "Manifold",
    "Orthogonal",
    "Product",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "from_geoopt",
]
