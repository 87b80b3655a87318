"""`torch.optim` optimizers that keep constrained weights on their manifolds."""

from .adam import RiemannianAdam
from .base import RiemannianOptimizer
from .rmsprop import RiemannianRMSprop
from .sgd import RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianOptimizer", "RiemannianRMSprop", "RiemannianSGD"]
