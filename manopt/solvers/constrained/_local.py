"""What the Newton test sees: the Lagrangian, along the active constraints."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._equilibration import balance
from .._hessian import Operator
from .._space import dot, widened
from ..local import Change, Local
from ..sample import Sample
from ._expansion import Expansion
from ._lagrangian import Lagrangian
from ._normals import DenseNormals, LargeNormals
from ._quadratic import times, top, transposed

# A slope within so many roundings of the cost's whole gradient is none.
_ROUNDINGS = 4
# Over this multiple of eps^(1/3), what bending changes of the Lagrangian is rounding.
_STRAIGHT = 2
# A second Hessian is taken at this multiple of the way to the solution.
_BEYOND = 4


class Active(Local):
    """The `offset` is the step to feasibility, and the gradient is the one at its end."""

    normals: DenseNormals | LargeNormals
    active: Array
    #: The least-squares multipliers, and what each contributes as a share of the cost's gradient.
    fitted: Array
    shares: Array

    def __init__(self, lagrangian: Lagrangian, multipliers: Tensor, here: Sample, values: Tensor):
        """`here` has the cost and the Lagrangian's gradient."""
        self.lagrangian, self.multipliers, self.values = lagrangian, multipliers, values
        self.whole = self._with_constraints(here, values)
        super().__init__(lagrangian.problem, self.whole)
        # The Hessian is scaled to have terms of size 1, and errs as the multipliers do.
        self.least_sure = self.space.eps**0.5

    def _with_constraints(self, sample: Sample, values: Tensor) -> Sample:
        return Sample(sample.x, sample.cost + dot(self.multipliers, values), *sample[2:])

    def _see(self, gradient: Tensor, of_cost: Tensor) -> None:
        """The terms of the gradient cancel, so it has the rounding of the cost's own."""
        x, whole = self.whole.x, self.whole
        terms = whole.egrad.abs() + self.space.lower(x, of_cost[None])[0].abs()
        self.here = Sample(x, whole.cost, gradient, terms)

    def evaluate(self, x: Tensor) -> tuple[Sample, Tensor]:
        """The Lagrangian, and the values of the constraints."""
        sample, values = self.lagrangian.sample(x, self.multipliers)
        return self._with_constraints(sample, values), values

    def sample(self, x: Tensor) -> Sample:
        return self._seen(self.evaluate(x)[0])

    def _seen(self, there: Sample) -> Sample:
        whole = self.whole
        change = self.space.transport(there.x, whole.x, there.grad) - whole.grad
        return there._replace(grad=self.here.grad + self.normals.restrict(change))

    def retract(self, v: Tensor) -> Tensor:
        """A long move is bent back to the active constraints, where the Lagrangian is the cost.

        One that is too long for that is not made.
        """
        x, space, constraints = self.whole.x, self.space, self.lagrangian.constraints
        extent, y = self.lagrangian.variables.extent, space.retract(x, v)
        (first,) = read(extent(x, v))
        going = long = first > _STRAIGHT * space.eps ** (1 / 3)
        left = first
        while some(going):
            back = self.lift(constraints(y))
            (length,) = read(extent(x, back))
            going, left = going & (length < left / 2), np.where(going, length, left)
            v = v - back.where(space.column(going), 0)
            y, going = space.retract(x, v), going & (length > space.eps**0.5 * first)
        lost = long & ~(left <= space.eps**0.5)
        return x.where(space.column(lost), y) if some(lost) else y

    def lift(self, values: Tensor) -> Tensor:
        """The shortest step that changes the active constraints by these values."""
        raise NotImplementedError

    def change(self, v: Tensor) -> Change:
        whole, there = self.whole, self.evaluate(self.retract(self.project(v)))[0]
        chord = widened(there.x) - whole.x
        misfit = there.cost - whole.cost - dot(there.egrad + whole.egrad, chord) / 2
        seen = self._seen(there)
        return Change(seen, seen.grad, misfit)

    def project(self, v: Tensor) -> Tensor:
        return self.normals.project(v)

    def _whole_hessian(self) -> Operator:
        self.lagrangian.use(self.multipliers)
        return self.second_order.at(self.whole, trust=True)

    def hessian_at(self, there: Sample) -> Operator:
        """Elsewhere, it is also beyond the constraints and the multipliers that fit.

        So a curvature that is only due to the errors of those changes by more than itself.
        """
        if there is self.here:
            product = self._whole_hessian()
        else:
            assert self.offset is not None and self.offset_noise is not None
            space, y = self.space, self.multipliers
            error = space.column(self.fitted) - y
            # A larger one shows that this is no solution, and says nothing of the curvature.
            error = error.where(error.abs() <= self.least_sure * y.abs(), 0)
            y = y + _BEYOND * (error + _ROUNDINGS * space.eps * y)
            x = space.retract(there.x, space.tangent(there.x, _BEYOND * (self.offset + self.offset_noise[0])))
            sample = self.lagrangian.sample(x, y)[0]
            self.lagrangian.use(y)
            product = self.second_order.at(sample, trust=True)
        return lambda v: self.normals.restrict(product(v))

    def check_hessian(self, mask: Array) -> None:
        self.lagrangian.use(self.multipliers)
        self.second_order.at(self.whole, check=self.space.column(mask))
        vars(self).pop("hessian", None)


class SmallActive(Active):
    normals: DenseNormals

    def expand(self, model: Expansion, active: Array, mask: Array) -> None:
        x, space, variables = self.whole.x, self.space, self.lagrangian.variables
        self.model = model
        of_cost = model.vectors(model.gradient[:, None])[0]
        self._see(of_cost, of_cost)
        scaling, curvature = balance(self.basis, self.here, model.hessian, model.gradient)
        variables.terms = space.column(top(model.gradient * scaling) ** 2)
        variables.bound_sizes(x, self.here.cost, curvature, space.column(mask))
        self.normals = normals = DenseNormals(self.problem, x, model, scaling, active)
        wanted = np.concatenate([-model.values[:, None], _jitter(model.rounding)], 1)
        offsets = normals.lift(wanted)
        bend, normal = times(model.hessian, offsets[:, 0]), transposed(model.jacobian)
        # Not with the method's multipliers: huge ones of nearly dependent constraints hide a slope.
        least = -normals.fit(model.gradient)
        residual = model.gradient + times(normal, least)
        terms = abs(model.gradient) + times(abs(normal), abs(least))
        rounding = times(abs(normals.null), terms) + top(residual * scaling)
        slopes = times(normals.null, residual + bend)
        # Where nothing is curved the gradient shows no noise, though it has been rounded.
        curved = abs(normals.null @ model.hessian @ transposed(normals.null)).max(-1) > self.least_sure
        slopes *= curved | (abs(slopes) > _ROUNDINGS * space.eps * rounding)
        vectors = model.vectors(offsets)
        self.offset, self.offset_noise = vectors[0], vectors[1:]
        along = torch.bmm(space.column(slopes[:, None]), normals.duals.transpose(0, 1))[:, 0]
        self.here = self.here._replace(grad=along)
        fitted = model.multipliers - normals.fit(model.gradient + times(normal, model.multipliers))
        lengths = abs(model.jacobian * scaling[:, None]).max(-1)
        self.shares = fitted * lengths / top(model.gradient * scaling)
        self.fitted = fitted - normals.fit(bend)
        self._matrix, self.hessian = normals.restricted(model.hessian)

    def lift(self, values: Tensor) -> Tensor:
        return self.model.vectors(self.normals.lift(read(values)[0][:, None]))[0]

    def whole_matrix(self, basis: Tensor) -> Array:
        images = self._whole_hessian()(basis)
        return self.space.products(self.whole.x, basis, images).cpu().numpy()

    def check_hessian(self, mask: Array) -> None:
        super().check_hessian(mask)
        hessian = np.nan_to_num(self.whole_matrix(self.model.basis))
        self._matrix, self.hessian = self.normals.restricted(hessian)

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
    normals: LargeNormals
    # By the curvatures that the augmented Lagrangian has left.
    preconditioned = True

    def lift(self, values: Tensor) -> Tensor:
        return self.normals.lift(values)

    def expand(self, normals: LargeNormals, rounding: Array) -> None:
        self.normals, whole, space = normals, self.whole, self.space
        of_cost = whole.grad - normals.jacobian.pull(self.multipliers)
        size, self.offset = space.norm(whole.x, of_cost), -normals.lift(self.values)
        self.offset_noise = torch.stack([*map(normals.lift, space.column(_jitter(rounding)).unbind(1))])
        residual = whole.grad + self._whole_hessian()(self.offset).nan_to_num(0, 0, 0)
        gradient = normals.restrict(residual)
        self._see(gradient * (space.norm(whole.x, gradient) > _ROUNDINGS * space.eps * size), of_cost)
        fitted = self.multipliers - normals.fit(whole.grad)
        self.fitted, self.shares = read(fitted, fitted * normals.lengths / size)


def _jitter(rounding: Array) -> Array:
    """Two samples of the constraints' noise, on the second axis."""
    angles = np.arange(rounding.shape[-1]) ** 2 + np.array([[0], [np.pi / 2]]) + np.pi / 4
    samples: Array = rounding[:, None] * np.sin(angles)
    return samples
