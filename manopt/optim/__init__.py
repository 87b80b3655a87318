"""`torch.optim` optimizers that keep constrained weights on their manifolds."""

from .adam import RiemannianAdam
from .adamw import RiemannianAdamW
from .base import RiemannianOptimizer
from .langevin import RiemannianLangevin
from .muon import RiemannianMuon
from .rmsprop import RiemannianRMSprop
from .sgd import RiemannianSGD

__all__ = [
    "RiemannianAdam",
    "RiemannianAdamW",
    "RiemannianLangevin",
    "RiemannianMuon",
    "RiemannianOptimizer",
    "RiemannianRMSprop",
    "RiemannianSGD",
]
