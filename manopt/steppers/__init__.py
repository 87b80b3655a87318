"""Functional steppers: small Euclidean rules under one shared Riemannian step."""

from ._rule import Context, Slot, declare
from .adam import Adam
from .base import Stepper
from .gradient_descent import GradientDescent
from .momentum import Momentum
from .muon import Muon
from .rmsprop import RMSProp

__all__ = [
    "Adam",
    "Context",
    "GradientDescent",
    "Momentum",
    "Muon",
    "RMSProp",
    "Slot",
    "Stepper",
    "declare",
]
