"""Stochastic gradient Langevin dynamics."""

from torch import Tensor

from ..manifolds import Manifold
from ..steppers.langevin import Langevin
from .base import NonFinite, Params, RiemannianOptimizer


def _langevin(
    manifold: Manifold, temperature: float, momentum: float, seed: int | None
) -> Langevin:
    return Langevin(manifold, temperature, momentum, seed=seed)


class RiemannianLangevin(RiemannianOptimizer):
    """Samples exp(−loss / temperature): every parameter steps as `manopt.Langevin` does.

    For a posterior, where the loss is a mean over N data, `temperature` is 1 / N. `weight_decay`
    is a normal prior. A sparse gradient counts as a dense one, since every row must diffuse.

    By default the seed comes from torch's generator, and in a process group all take that of rank
    0 at their first step, so that replicas stay equal. Processes that hold different chains or
    parameters give each its own `seed`. The other arguments are `RiemannianOptimizer`'s.
    """

    _rule = staticmethod(_langevin)
    _telling = ("temperature",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        temperature: float = 1.0,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        seed: int | None = None,
        maximize: bool = False,
        capturable: bool = False,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            _langevin,
            lr,
            temperature=temperature,
            momentum=momentum,
            weight_decay=weight_decay,
            seed=seed,
            maximize=maximize,
            capturable=capturable,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )
