"""Checks that a manifold's operations agree with each other."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds._linalg.factorisations import matrix_rank
from ..manifolds.base import Device, Point
from ..manifolds.product import flatten
from ..solvers._objective import Functions
from ..solvers._random import seeded_from
from ..solvers._space import Space, dot
from ._derivatives import Line
from .report import Report, Slope, measure_slope

# Past this many entries a point, finding the rank of the tangent projection takes too long.
_MOST_ENTRIES = 2000


def check_manifold(
    manifold: Manifold, *, generator: torch.Generator | None = None, device: Device = None
) -> Report:
    """Test the operations that `manifold` has against each other, at random float64 points."""
    manifold = as_manifold(manifold)
    drawn = manifold.random_point(3, generator=generator, dtype=torch.float64, device=device)
    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        tensors = [part.clone() for part in flatten(manifold, drawn, "x")]
        probe = _Probe(Space(manifold, tensors, (3,)), tensors, seeded_from(generator))
        probe.projections()
        probe.metric()
        probe.retraction()
        probe.batching()
        for optional in (probe.geodesics, probe.logarithm, probe.parallel_transport, probe.hessian):
            with contextlib.suppress(NotImplementedError):
                optional()
    return Report(probe.slopes, probe.residuals, 1e-7)


class _Probe:
    def __init__(self, space: Space, tensors: list[Tensor], generator: torch.Generator) -> None:
        self.space, self.generator, self.x = space, generator, space.join(tensors)
        self.a, self.b = torch.randn(
            2, *self.x.shape, generator=generator, dtype=space.dtype, device="cpu"
        ).to(self.x)
        self.u, self.v = (self._short(space.long_tangent(self.x, a)) for a in (self.a, self.b))
        self.slopes: dict[str, Slope] = {}
        self.residuals: dict[str, float] = {}

    def projections(self) -> None:
        space, x = self.space, self.x
        self._same("project leaves a point alone", self._do("project", x), x)
        self._holds("contains accepts a point", space.manifold.contains(space.point(x)))
        self._same("to_tangent leaves a tangent alone", space.tangent(x, self.v), self.v)
        if space.width <= _MOST_ENTRIES:
            spanning = space.tangent(x, space.noise(self.generator, space.width + 8))[:, 0]
            rank = matrix_rank(spanning.nan_to_num(), atol=1e-8, rtol=1e-8)
            self.residuals["dim is the rank of to_tangent"] = abs(rank - space.manifold.dim)

    def metric(self) -> None:
        space, x, u, v = self.space, self.x, self.u, self.v
        self._same("inner is symmetric", space.inner(x, u, v), space.inner(x, v, u))
        self._same(
            "norm agrees with inner",
            space.manifold.norm(space.point(x), space.point(v)),
            space.norm(x, v)[:, 0],
        )
        gradient = space.gradient(x, self.a)
        self._same("gradient is tangent", space.tangent(x, gradient), gradient)
        self._same("gradient gives the derivative", space.inner(x, gradient, v), dot(self.a, v))

    def retraction(self) -> None:
        space, x, v = self.space, self.x, self.v
        self._order("retract follows its vector", lambda t: space.retract(x, t * v) - x - t * v, 2)
        y = space.retract(x, v / 2)
        self._holds("retract stays on the manifold", space.manifold.contains(space.point(y)))
        carried = self._do("transport", x, y, self.u)
        self._same("transport gives a tangent", space.tangent(y, carried), carried)
        self._same("transport in place does nothing", self._do("transport", x, x, v), v)

    def batching(self) -> None:
        space, x, v = self.space, self.x, self.v
        calls = {
            "project": [x + self.a / 10],
            "to_tangent": [x, self.a],
            "retract": [x, v / 2],
            "inner": [x, v, v],
        }
        for name, rows in calls.items():
            together = space.each(name, *rows)
            alone = space.each(
                lambda leaf, *parts, name=name: getattr(leaf, name)(*(part[1] for part in parts)),
                *rows,
            )
            self._same(
                f"{name} treats a batch point by point",
                torch.cat([part[1].flatten() for part in together]),
                torch.cat([part.flatten() for part in alone]),
            )

    def geodesics(self) -> None:
        space, x, v = self.space, self.x, self.v
        self._order("exp follows its vector", lambda t: self._do("exp", x, t * v) - x - t * v, 2)
        behind, y, ahead = (self._do("exp", x, (0.5 + h) * v) for h in (-1e-5, 0, 1e-5))
        self._holds("exp stays on the manifold", space.manifold.contains(space.point(y)))
        self._same("exp keeps its speed", space.norm(y, (ahead - behind) / 2e-5), space.norm(x, v))

    def logarithm(self) -> None:
        space, x, v = self.space, self.x, self._before_the_cut_locus(self.v / 2)
        y = self._do("exp", x, v)
        self._same("log inverts exp", self._do("log", x, y), v)
        self._same(
            "dist is the length of log",
            space.manifold.dist(space.point(x), space.point(y)),
            space.norm(x, v)[:, 0],
        )

    def parallel_transport(self) -> None:
        space, x, u, v = self.space, self.x, self.u, self.v / 2
        y = self._do("exp", x, v)
        cu, cv = (self._do("parallel_transport", x, y, w) for w in (u, v))
        self._same("parallel_transport keeps lengths", space.norm(y, cu + cv), space.norm(x, u + v))
        self._same("parallel_transport follows the geodesic", cv, -self._do("log", y, x))

    def hessian(self) -> None:
        # A linear cost has no Euclidean Hessian, which leaves the part that the geometry adds.
        space, x, a = self.space, self.x, self.a
        if any(leaf._quotient for leaf in space.leaves):
            # Here it must not tell apart the tensors that stand for one point.
            a = torch.func.vjp(lambda b: space.join(space.each("to_tangent", x, b)), a)[1](a)[0]

        def cost(point: Point) -> Tensor:
            return torch.sum(space.join(flatten(space.manifold, point, "x")) * a, -1)

        if space.manifold.contains(space.point(x)).all():
            line = Line(Functions(cost), space.manifold, space.point(x), self.generator)
            hv = space.hessian(x, a, torch.zeros_like(x), line.v)
            self.slopes["riemannian_hessian gives the second derivative"] = line.slope(hv)

    def _do(self, operation: str, *rows: Tensor) -> Tensor:
        return self.space.join(self.space.each(operation, *rows))

    def _short(self, v: Tensor) -> Tensor:
        """`v` with a length of 1 at most, and less where its geodesic would end before that."""
        space = self.space
        v = v / space.norm(self.x, v).clamp_min(1)
        with contextlib.suppress(NotImplementedError):
            for _ in range(20 * space.limited):
                if self._do("exp", self.x, 2 * v).isfinite().all():
                    break
                v = v / 2
        return v

    def _before_the_cut_locus(self, v: Tensor) -> Tensor:
        """`v`, halved for as long as `log` finds a shorter geodesic with the same end."""
        space, x = self.space, self.x
        for _ in range(20):
            y = self._do("exp", x, v)
            w = self._do("log", x, y)
            saved = space.norm(x, v) - space.norm(x, w)
            if not (saved > 1e-7).any():
                break
            missed = space.norm(y, self._do("log", y, self._do("exp", x, w)))
            v = torch.where((saved > 1e-7) & (missed < 1e-9), v / 2, v)
        return v

    def _same(self, name: str, actual: object, expected: object) -> None:
        first, second = (torch.as_tensor(a).cpu() for a in (actual, expected))
        error = ((first - second).norm() / second.norm().clamp_min(1)).item()
        self.residuals[name] = error if first.shape == second.shape else math.inf

    def _holds(self, name: str, flags: Tensor) -> None:
        self.residuals[name] = 1 - flags.float().mean().item()

    def _order(self, name: str, error: Callable[[float], Tensor], expected: int) -> None:
        eps = self.space.eps
        noise = eps * self.x.norm().item()
        self.slopes[name] = measure_slope(lambda t: error(t).norm().item(), expected, noise, eps)
