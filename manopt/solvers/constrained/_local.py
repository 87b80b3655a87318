"""What the Newton test sees: the Lagrangian, along the active constraints."""

import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, finite, on_host, read, some
from .._equilibration import balance
from .._hessian import Operator
from .._space import dot, magnitude, widened
from ..local import Change, Local
from ..sample import Sample
from ._constraints import ROUNDINGS
from ._expansion import Expansion
from ._lagrangian import Lagrangian
from ._normals import DenseNormals, Jacobian, LargeNormals
from ._quadratic import times, top, transposed
from ._scales import rounding

# Over this multiple of eps^(1/3), what bending changes of the Lagrangian is rounding.
_STRAIGHT = 2
# A second Hessian is taken at this multiple of the way to the solution.
_BEYOND = 4
# The most corrections of the multipliers at a far point. Each gains about a digit.
_REFITS = 16


class Iterate(NamedTuple):
    #: The cost, with the gradient of the Lagrangian.
    sample: Sample
    multipliers: Tensor
    values: Tensor
    #: What SQP knows there, if it has led there.
    model: Expansion | None


class Active(Local, abc.ABC):
    """The `offset` is the step to feasibility, and the gradient is the one at its end."""

    normals: DenseNormals | LargeNormals
    offset: Tensor
    offset_noise: Tensor
    #: The least-squares multipliers, and what each adds as a share of the cost's gradient.
    fitted: Array
    shares: Array

    def __init__(self, lagrangian: Lagrangian, iterate: Iterate, active: Array) -> None:
        self.lagrangian, self.active = lagrangian, active
        self.multipliers, self.values = iterate.multipliers, iterate.values
        #: The Lagrangian with its whole gradient.
        self.full = self._with_constraints(iterate.sample, iterate.values)
        super().__init__(lagrangian.problem, self.full)
        # The Hessian is scaled to have terms of size 1, and errs as the multipliers do.
        self.least_sure = self.space.eps**0.5

    def _with_constraints(self, sample: Sample, values: Tensor) -> Sample:
        return Sample(sample.x, sample.cost + dot(self.multipliers, values), *sample[2:])

    def _with_gradient(self, gradient: Tensor, of_cost: Tensor) -> Sample:
        """The terms of the gradient cancel, so it has the rounding of the cost's own."""
        full = self.full
        terms = full.egrad.abs() + self.space.lower(full.x, of_cost[None])[0].abs()
        return Sample(full.x, full.cost, gradient, terms)

    def evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The Lagrangian, and the values of the constraints."""
        values = self.lagrangian.constraints(x)
        return self.lagrangian.base.cost(x) + dot(self.multipliers, values), values

    def cost(self, v: Tensor) -> Tensor:
        return self.evaluate(self.retract(self.project(v)))[0]

    def sample(self, x: Tensor) -> Sample:
        """Its gradient is carried back to `here`."""
        there, change = self._sample(x, self.multipliers)
        return there._replace(grad=self.here.grad + self.normals.restrict(change))

    def _sample(self, x: Tensor, multipliers: Tensor) -> tuple[Sample, Tensor]:
        """Also the change of the whole gradient."""
        there = self._with_constraints(*self.lagrangian.sample(x, multipliers))
        return there, self.space.transport(there.x, self.full.x, there.grad) - self.full.grad

    def settled_sample(self, x: Tensor) -> Sample:
        """On the constraints, and with the multipliers that fit there."""
        start, y, last = self.full.x, self.multipliers, np.full(len(x), np.inf)[:, None]
        x = self.retract(self.project(self.space.tangent(start, self.space.toward(start, x))))
        for _ in range(_REFITS):
            there, change = self._sample(x, y)
            (size,) = read(magnitude(error := self._fit(change)))
            if not some(size < last / 2):
                break
            y, last = y - error, size
        return there._replace(grad=self.here.grad + self.normals.restrict(change))

    @abc.abstractmethod
    def _fit(self, gradient: Tensor) -> Tensor:
        """The multipliers whose pull is nearest to a gradient."""

    def change(self, v: Tensor) -> Change:
        """A probe that cannot be bent, as around a tiny ball, is cut until it need not be."""
        full, there = self.full, self.sample(self._bent(v, cut=True))
        misfit = (
            there.cost - full.cost - dot(there.egrad + full.egrad, widened(there.x) - full.x) / 2
        )
        return Change(there, there.grad, misfit)

    def project(self, v: Tensor) -> Tensor:
        return self.normals.project(v)

    def retract(self, v: Tensor) -> Tensor:
        """A move that is too long to be bent is not made."""
        return self._bent(v, cut=False)

    def _bent(self, move: Tensor, cut: bool) -> Tensor:
        """A long move is bent back to the active constraints, where the Lagrangian is the cost."""
        x, space, constraints = self.full.x, self.space, self.lagrangian.constraints
        extent, v, y = self.lagrangian.variables.extent, move, space.retract(x, move)
        left = first = read(extent(x, v))[0]
        straight = _STRAIGHT * space.eps ** (1 / 3)
        going = long = first > straight
        while some(going):
            back = self.normals.lift(constraints(y))
            (length,) = read(extent(x, back))
            going, left = going & (length < left / 2), np.where(going, length, left)
            v = v - back.where(space.column(going), 0)
            # The multipliers there are off by about the move, which weighs what is left.
            y, going = space.retract(x, v), going & (length * first > space.eps)
        if not some(lost := long & ~(left <= space.eps**0.5)):
            return y
        instead = (
            space.retract(x, move * space.column(lost * finite(straight / first))) if cut else x
        )
        return instead.where(space.column(lost), y)

    def _full_hessian(self) -> Operator:
        self.lagrangian.use(self.multipliers)
        return self.second_order.at(self.full, trust=True)

    def hessian_at(self, there: Sample) -> Operator:
        """Elsewhere, it is also beyond the constraints and the multipliers that fit.

        So a curvature that is only due to the errors of those changes by more than itself.
        """
        if there is self.here:
            product = self._full_hessian()
        else:
            space, y = self.space, self.multipliers
            error = space.column(self.fitted) - y
            # A larger one shows that this is no solution, and says nothing of the curvature.
            error = error.where(error.abs() <= self.least_sure * y.abs(), 0)
            y = y + _BEYOND * (error + ROUNDINGS * space.eps * y)
            way = space.tangent(there.x, _BEYOND * (self.offset + self.offset_noise[0]))
            sample = self.lagrangian.sample(space.retract(there.x, way), y)[0]
            self.lagrangian.use(y)
            product = self.second_order.at(sample, trust=True)
        return lambda v: self.normals.restrict(product(v))

    def check_hessian(self, mask: Array) -> None:
        self.lagrangian.use(self.multipliers)
        self.second_order.at(self.full, check=self.space.column(mask))
        vars(self).pop("hessian", None)


class SmallActive(Active):
    """With dense matrices."""

    normals: DenseNormals

    def __init__(
        self, lagrangian: Lagrangian, iterate: Iterate, active: Array, mask: Array
    ) -> None:
        super().__init__(lagrangian, iterate, active)
        if iterate.model is not None:
            self.second_order.trust_autograd()
        self.model = model = iterate.model or self._expand()
        x, space, variables = self.full.x, self.space, lagrangian.variables
        of_cost = model.vectors(model.gradient[:, None])[0]
        sample = self._with_gradient(of_cost, of_cost)
        scaling, curvature = balance(self.basis, sample, model.hessian, model.gradient)
        size = top(model.gradient * scaling)
        variables.terms = space.column(size**2)
        variables.bound_sizes(x, sample.cost, curvature, space.column(mask))
        self.normals = normals = DenseNormals(space, x, model, scaling, active)
        self._use(model.hessian)

        offsets = normals.steps(
            np.concatenate([-model.values[:, None], _jitter(model.rounding)], 1)
        )
        vectors, bend = model.vectors(offsets), times(model.hessian, offsets[:, 0])
        self.offset, self.offset_noise = vectors[0], vectors[1:]
        self.here = sample._replace(grad=normals.gradient(self._slopes(bend, scaling)))
        fitted = model.multipliers - normals.fit(model.residual)
        self.shares = fitted * abs(model.jacobian * scaling[:, None]).max(-1) / size
        self.fitted = fitted - normals.fit(bend)

    def _expand(self) -> Expansion:
        full, lagrangian, space = self.full, self.lagrangian, self.space
        jacobian = Jacobian(lagrangian.problem, lagrangian.constraints, full.x)
        basis, sizes = self.basis.at(full.x), lagrangian.variables.sizes(full.x).expand_as(full.x)
        of_cost = space.products(full.x, (full.grad - jacobian.pull(self.multipliers))[None], basis)
        noise = rounding(lagrangian.constraints, lagrangian.variables.flat, full.x, self.values)
        cost, gradient, values, y, floor, lengths = read(
            full.cost, of_cost[:, 0], self.values, self.multipliers, noise, sizes
        )
        rows = torch.stack([jacobian.times(v) for v in basis], -1).cpu().numpy()
        model = Expansion(basis, cost, gradient, values, rows, y, self._full_matrix(basis), floor)
        return model.without_constants(lengths[:, self.basis.members])

    def _fit(self, gradient: Tensor) -> Tensor:
        coordinates = self.space.products(self.full.x, gradient[None], self.model.basis)[:, 0]
        return self.space.column(self.normals.fit(on_host(coordinates)))

    def _full_matrix(self, basis: Tensor) -> Array:
        products = self.space.products(self.full.x, basis, self._full_hessian()(basis))
        return finite(products.cpu().numpy())

    def _use(self, hessian: Array) -> None:
        self._reduced = self.normals.null @ hessian @ transposed(self.normals.null)
        self._matrix = self.space.column(self._reduced)
        self.hessian = self.normals.operator(self._matrix)

    def _slopes(self, bend: Array, scaling: Array) -> Array:
        """Along the frame. Huge multipliers of nearly dependent constraints must hide none."""
        gradient, normals, columns = (
            self.model.gradient,
            self.normals,
            transposed(self.model.jacobian),
        )
        least = normals.fit(gradient)
        residual = gradient - times(columns, least)
        slopes = times(normals.null, residual + bend)
        # Where nothing is curved the gradient shows no noise, though it has been rounded.
        if some(straight := abs(self._reduced).max(-1) <= self.least_sure):
            terms = times(abs(normals.null), abs(gradient) + times(abs(columns), abs(least)))
            noise = ROUNDINGS * self.space.eps * (terms + top(residual * scaling))
            slopes = np.where(straight & (abs(slopes) <= noise), 0, slopes)
        return slopes

    def check_hessian(self, mask: Array) -> None:
        super().check_hessian(mask)
        self._use(self._full_matrix(self.model.basis))

    @property
    def dim(self) -> int:
        return len(self.normals.frame)

    def frame(self) -> Tensor:
        return self.normals.frame

    def matrix(self, frame: Tensor) -> Tensor:
        return self._matrix

    def scaling(self, matrix: Array, slopes: Array, mask: Array) -> None:
        return None


class LargeActive(Active):
    """With products alone."""

    normals: LargeNormals
    # By the curvatures that the augmented Lagrangian has left.
    preconditioned = True

    def __init__(
        self, lagrangian: Lagrangian, iterate: Iterate, active: Array, mask: Array
    ) -> None:
        super().__init__(lagrangian, iterate, active)
        full, space = self.full, self.space
        jacobian = Jacobian(lagrangian.problem, lagrangian.constraints, full.x)
        noise = rounding(lagrangian.constraints, lagrangian.variables.flat, full.x, self.values)
        self.normals = normals = LargeNormals(jacobian, space.column(active), noise)
        jitter = space.column(_jitter(*read(noise))).unbind(1)
        self.offset = -normals.lift(self.values)
        self.offset_noise = torch.stack([normals.lift(a) for a in jitter])
        of_cost = full.grad - jacobian.pull(self.multipliers)
        size, bend = space.norm(full.x, of_cost), self._full_hessian()(self.offset)
        gradient = normals.restrict(full.grad + bend.nan_to_num(0, 0, 0))
        visible = space.norm(full.x, gradient) > ROUNDINGS * space.eps * size
        self.here = self._with_gradient(gradient * visible, of_cost)
        fitted = self.multipliers - normals.fit(full.grad)
        self.fitted, self.shares = read(fitted, fitted * normals.lengths / size)

    def _fit(self, gradient: Tensor) -> Tensor:
        return self.normals.fit(gradient)


def _jitter(rounding: Array) -> Array:
    """Two samples of the constraints' noise, on the second axis."""
    angles = np.arange(rounding.shape[-1]) ** 2 + np.array([[1], [3]]) * np.pi / 4
    samples: Array = rounding[:, None] * np.sin(angles)
    return samples
