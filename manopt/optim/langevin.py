"""Stochastic gradient Langevin dynamics."""

from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._volume import Measure
from ..steppers.langevin import Langevin
from .base import NonFinite, Params, RiemannianOptimizer


def _langevin(
    manifold: Manifold,
    temperature: float,
    momentum: float,
    seed: int | None,
    measure: Measure | None,
) -> Langevin:
    return Langevin(manifold, temperature, momentum, seed=seed, measure=measure)


class RiemannianLangevin(RiemannianOptimizer):
    """Samples exp(−loss / temperature): every parameter steps as `manopt.Langevin` does.

    For a posterior, where the loss is a mean over N data, `temperature` is 1 / N. `weight_decay`
    is a normal prior. A sparse gradient counts as a dense one, since every row must diffuse.

    `measure` says whether that is a density in the "entries" of the parameters or in their
    Riemannian "volume". It is required for a parameter on which the two give different laws.

    By default the seed comes from torch's generator, and processes share that of each parameter
    that has the same value and gradient at its first step, so that replicas stay equal.
    The other arguments are `RiemannianOptimizer`'s.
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
        measure: Measure | None = None,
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
            measure=measure,
            maximize=maximize,
            capturable=capturable,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )
