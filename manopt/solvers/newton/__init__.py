"""The one test of every method with derivatives: how long is the Newton step?"""

from ._estimate import is_dense
from .test import NewtonTest, estimate_error

__all__ = ["NewtonTest", "estimate_error", "is_dense"]
