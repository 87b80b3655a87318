"""Cost plus penalty on the face where the penalty is smooth, such as the nonzero entries.

The face is that of z, the end of the proximal gradient step from the point. So it includes the
entries that should leave zero, and lacks those that should go there. With D the derivative of
prox, its directions are the range of D, and on them the penalty has the Hessian (D⁺ − I)/t.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import eigh
from .._arrays import Array, largest, read, some
from .._hessian import Operator
from .._space import dot, widened
from ..local import Change, Local
from ..problem import Problem
from ..sample import Sample
from ._tangent_prox import Shifted, TangentProx


class Face(Local):
    """Gradients continue smoothly beyond the kinks. Costs are the true ones."""

    def __init__(
        self, problem: Problem, plane: TangentProx, here: Sample, x: Tensor, at: Shifted, t: Tensor
    ) -> None:
        """`at` solves the subproblem with the step length `t` at `x`, the point in float64."""
        super().__init__(problem, here)
        self.plane, self.penalty, self.at, self.t = plane, plane.penalty, at, t
        noise = self.space.fixed_noise(0)
        image = at.prox.derivative(noise)
        #: The entries that can move on the face.
        self.alive = image != 0
        self._axes = widened(self.alive)
        departure = ((image - noise * self._axes).abs_() > self.penalty.error(noise)).any(-1, True)
        step = at.prox.point - x
        counts, curved = read(self._axes.sum(-1, True), departure)
        #: Whether the penalty is linear in those entries, as L1 and bounds are, so that D is exact.
        self.linear, self._entries = not some(curved > 0), max(int(counts.max()), 1)
        self._project = plane.within(x, self._restrict, self.linear)
        self._subgradient = self.penalty.subgradient(at.prox.shrinkage, t)
        self.here = Sample(here.x, here.cost, self._gradient(x, here.egrad), here.egrad)
        offset = step - self._restrict(step)
        if (offset.abs() > self.penalty.rounding(at.w)).any():
            self.offset = self.space.tangent(x, offset)

    @property
    def accuracy(self) -> Tensor:
        own = super().accuracy
        return own if self.linear else own.clamp_min(self.penalty.roughness)

    @property
    def dim(self) -> int:
        return min(self._entries, self.space.most_dim)

    def continues(self, earlier: Local) -> bool:
        return isinstance(earlier, Face) and self.alive.equal(earlier.alive)

    def project(self, v: Tensor) -> Tensor:
        return self._project(v)

    def sample(self, x: Tensor) -> Sample:
        return self._whole(self.objective.sample(x))

    def change(self, v: Tensor) -> Change:
        """The misfit is that of the smooth part, whose gradient alone may be wrong."""
        here, smooth = self.here, self.objective.sample(self.retract(v))
        there, chord = self._whole(smooth), widened(smooth.x) - here.x
        misfit = smooth.cost - self._smooth_cost - dot(smooth.egrad + here.egrad, chord) / 2
        return Change(there, there.grad, misfit)

    def hessian_at(self, there: Sample) -> Operator:
        smooth = self.lagrangian_at(there)

        def product(v: Tensor) -> Tensor:
            v = self._restrict(v)
            if self.linear:
                return self.project(smooth(v))
            return self.project(smooth(v) + self.space.gradient(there.x, self._penalty_hessian(v)))

        return product

    def lagrangian_at(self, there: Sample) -> Operator:
        """The Riemannian Hessian of f + ⟨s, ·⟩, for the subgradient s, in all directions."""
        space, x, s = self.space, there.x, self._slope(there.x)
        smooth = self.second_order.at(self._smooth(there), trust=True)
        if self.plane.free:
            return smooth

        def bending(v: Tensor) -> Tensor:
            if self.second_order.by_formula:
                return space.hessian(x, s, torch.zeros_like(v), v)
            if v.ndim > 2:
                return torch.stack([bending(one) for one in v])
            h = (space.eps**0.5 / self.objective.variables.extent(x, v)).nan_to_num(1, 1)
            change = space.gradient(space.retract(x, h * v), s) - space.gradient(x, s)
            return space.tangent(x, change / h)

        return lambda v: smooth(v) + bending(v)

    def check_hessian(self, mask: Array) -> None:
        self.second_order.at(self._smooth(self.here), check=self.space.column(mask))
        vars(self).pop("hessian", None)

    def frame(self) -> Tensor:
        return self._frame

    def scaling(self, matrix: Array, slopes: Array, mask: Array) -> Array | None:
        """A variable has the greatest curvature of the vectors that move it."""
        source, x = self.second_order, self.here.x
        variables, flags = source.variables, self.space.column(mask)
        if variables.alone:
            return None
        lengths = variables.lengths(x, self._frame)
        (extents,) = read((lengths / variables.sizes(x)).nan_to_num_(0, 0).amax(-1).T)
        # One that has none counts as curved by its slope, or else by its strongest coupling.
        own = np.fmax(np.abs(matrix.diagonal(0, 1, 2)), np.abs(slopes) * extents)
        own = np.where(own > 0, own, np.abs(matrix).max(-1))
        shares = lengths.square_()
        curvature = (shares * self.space.column(own.T[..., None])).amax(0)
        (own,) = read((shares * curvature).amax(-1).T)
        usual = np.where(largest(own) > 0, largest(own), 1)
        curvature = curvature.where(curvature > 0, self.space.column(usual))
        source.curvature = curvature.where(flags, source.curvature)
        # Entries that are bound for zero must not make the usual size tiny.
        variables.bound_sizes(
            x.where(self.alive | ~variables.flat, 0), self.here.cost, source.curvature, flags
        )
        return np.where(own > 0, own, usual) ** -0.5

    @functools.cached_property
    def _frame(self) -> Tensor:
        """The axes of the entries that are alive, projected and made orthonormal again."""
        space, x = self.space, self.here.x
        flags, places = self._axes.topk(self._entries, sorted=False)
        axes = flags.new_zeros(self._entries, *x.shape)
        axes.scatter_(-1, places.T.unsqueeze(-1), flags.T.unsqueeze(-1))
        if space.euclidean and self.linear:
            return axes
        axes = axes if space.weights is None else axes / space.weights.sqrt()
        vectors = self.project(space.tangent(x, axes))
        projector = space.products(x, vectors, vectors).nan_to_num_(0, 0, 0)
        # Distinct eigenvalues keep the eigenvectors from mixing variables, whose units may differ.
        ranks = torch.linspace(1, 2, self._entries, dtype=axes.dtype, device=axes.device)
        values, turn = eigh((projector * ranks) @ projector)
        turn = (turn * (values > 0.5).unsqueeze(1))[..., -self.dim :]
        return torch.bmm(turn.mT, vectors.transpose(0, 1)).transpose(0, 1)

    @functools.cached_property
    def _smooth_cost(self) -> Tensor:
        return self.here.cost - self.penalty.value(self.here.x)

    def _restrict(self, v: Tensor) -> Tensor:
        """D⁺Dv: the part of `v` along the face, with no regard to the manifold."""
        if self.linear:
            return self._axes * v
        return self.penalty.inverted(self.at.prox, self.at.prox.derivative(v), v)

    def _smooth(self, there: Sample) -> Sample:
        """What the Hessian of f needs of a sample."""
        return Sample(there.x, there.cost, self.space.gradient(there.x, there.egrad), there.egrad)

    def _whole(self, smooth: Sample) -> Sample:
        x, cost, _, egrad = smooth
        return Sample(x, cost + self.penalty.value(x), self._gradient(x, egrad), egrad)

    def _gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return self.project(self.space.gradient(x, egrad + self._slope(x)))

    def _slope(self, x: Tensor) -> Tensor:
        """The Euclidean gradient of the penalty's quadratic model."""
        if self.linear:
            return self._subgradient
        return self._subgradient + self._penalty_hessian(self._restrict(x - self.at.prox.point))

    def _penalty_hessian(self, v: Tensor) -> Tensor:
        prox = self.at.prox
        return self.penalty.subgradient(
            self.penalty.inverted(prox, v - prox.derivative(v), v), self.t
        )
