"""Functional steppers: small Euclidean rules under one shared Riemannian step."""

from ._rule import Context, Slot, declare
from .adam import Adam
from .base import Stepper
from .gradient_descent import GradientDescent
from .langevin import Langevin
from .momentum import Momentum
from .muon import Muon
from .rmsprop import RMSProp

__all__ = [
    "Adam",
    "Context",
    "GradientDescent",
    "Langevin",
    "Momentum",
    "Muon",
    "RMSProp",
    "Slot",
    "Stepper",
    "declare",
]
