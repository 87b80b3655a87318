"""`torch.optim` optimizers that keep constrained weights on their manifolds."""

from .adam import RiemannianAdam
from .rmsprop import RiemannianRMSprop
from .sgd import RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianRMSprop", "RiemannianSGD"]
