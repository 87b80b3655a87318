"""`torch.optim` optimizers that keep constrained weights on their manifolds."""

from .adam import RiemannianAdam
from .adamw import RiemannianAdamW
from .base import RiemannianOptimizer
from .muon import RiemannianMuon
from .rmsprop import RiemannianRMSprop
from .sgd import RiemannianSGD

__all__ = [
    "RiemannianAdam",
    "RiemannianAdamW",
    "RiemannianMuon",
    "RiemannianOptimizer",
    "RiemannianRMSprop",
    "RiemannianSGD",
]
