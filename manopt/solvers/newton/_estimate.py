"""The error of a point: the Newton step's length, and what noise can hide."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, finite, largest, length, on_host, read, some
from .._variables import Variables, greatest_ratio
from ..local import Local
from ..problem import Problem
from ._boundary import near_boundary
from ._lanczos import Lanczos
from ._model import NOISE, SIGNIFICANT, UNSURE, Model, Steps
from ._noise import CLEAR, Noise
from ._scales import Scales
from ._subspace import MOST_NUMBERS, Subspace, dense

# The Hessian is dense up to the first dimension; up to the second if the graph of the cost holds
# few numbers; and up to the third once the method has taken half as many iterations, or if it is
# known to be singular.
_ALWAYS_DENSE, _CHEAPLY_DENSE, _MOST_DENSE = 50, 128, 1000
# Lanczos leaves at most this share of its right-hand side, so that it meets every eigenvalue that
# stands apart. To conclude it also leaves no slope beyond the second share of the greatest
# curvature, or else the third share of the noise.
_RESIDUAL, DEPTH, _BELOW_NOISE = 1e-3, 1e-10, 0.01
# The products that Lanczos may always spend, and those for which it goes on down to the noise.
_PRODUCTS, _QUICK = 1000, 32
# The share of a condition number that a damped inverse Hessian is taken to leave.
_INVERTED = 1e-3
# Successive tests probe along other directions, of which there are so many.
_SEEDS = 7
# What two samples of noise are multiplied by, to cover a third.
_COVER = 1.5
# A variable that is still to move by this share of its scale may be on its way to a boundary.
_ONWARD = 0.01


class Estimate(NamedTuple):
    step: Tensor
    #: The step's length, its greatest share of a variable's scale, and the decrease it predicts.
    length: Array
    extent: Array
    gain: Array
    #: The error; and its greatest share of a variable's scale, range and own scale.
    error: Array
    of_scale: Array
    of_range: Array
    of_own: Array
    #: Whether noise accounts for the step.
    noise_only: Array
    #: Whether the error is only a lower bound.
    blind: Array


class Effort(NamedTuple):
    """For Lanczos: the products that it may spend unasked and in all, and what to expect."""

    spare: int = 0
    most: int | None = None
    condition: Array | float = 1.0
    #: The direction of least curvature that an earlier test has found.
    softest: Tensor | None = None


class Assessment:
    """A model of the cost at a point, which also serves at points nearby."""

    def __init__(self, problem: Problem, local: Local, mask: Array, effort: Effort) -> None:
        self.problem, self.local, self.mask = problem, local, mask
        self.dense = is_dense(problem, local.dim, mask)
        self._typical: Array | float = 0.0
        #: Whether the model has the least curvature that the solve has met.
        self.complete = mask
        #: The error below which the gradient is too small to hide a direction from Lanczos.
        self.reliable: Array | float = 0.0
        #: Whether the whole gradient is noise, of which a Krylov space holds only a part.
        self._quiet = ~mask
        self._guess: Tensor | None = None
        self._unresolved: Tensor | None = None
        self._hidden: Tensor | None = None
        if self.dense or effort.softest is not None:  # It serves only a first Lanczos solve.
            problem.scaling.inverse.forget()
        source, subspace = problem.second_order, self._prepare()
        if some(suspect := mask & self.noise.mismatched):
            # Autograd may be right elsewhere, and miss the curvature of |r|² where r is exactly 0.
            autograd = on_host(source.exact) & (problem.objective.functions.hessp is None)
            suspect &= ~source.checked | self.noise.undefined | autograd
            if some(self.noise.rough):
                suspect &= ~self.noise.random
            if some(suspect):
                local.check_hessian(suspect)
                subspace = self._prepare()
        # At a deficient rank, the manifold's curvature is unbounded, but no move feels it.
        if some(mask & self.noise.overrated) and source.by_formula and not problem.space.ambient:
            local.give_up_formula()
            subspace = self._prepare()
        problem.note_noise(local.here, self.noise.cost)
        solved = mask
        if subspace is None:
            subspace, solved = self._lanczos(effort)
        self.model = Model(subspace, self.noise, mask, problem.progress.stuck | self._quiet)
        self.conclusive = self.model.conclusive & solved
        local.forget_hessian()

    def _prepare(self) -> Subspace | None:
        """Measure the variables' curvatures, which size the probes, and then the noise."""
        problem, local, variables = self.problem, self.local, self.problem.variables
        subspace = None
        try:
            if self.dense:
                subspace = dense(local, self.mask)
            elif not (variables.alone or local.preconditioned):
                problem.equilibrate(local.here, problem.column(self.mask), local.hessian)
            self.scales = Scales.at(variables, local.here.x)
            seed = int(problem.progress.iterations[self.mask].max()) % _SEEDS
            self.noise = Noise(local, self.scales, seed, self.dense)
        except RuntimeError:  # Autograd may have no second derivative, which the check finds out.
            if not some(unchecked := self.mask & ~problem.second_order.checked):
                raise
            local.check_hessian(unchecked)
            return self._prepare()
        return subspace

    def _lanczos(self, effort: Effort) -> tuple[Subspace, Array]:
        """The solve starts from a random vector whose image is as large as the gradient.

        So it cannot end without meeting a direction of clearly negative curvature, even where the
        gradient has no part along that.
        """
        problem, local, noise, mask = self.problem, self.local, self.noise, self.mask
        x, g, variables = local.here.x, local.here.grad, problem.variables
        _, most, condition, softest = effort
        images = [local.precondition(v) for v in (g, noise.samples[0], noise.images[0])]
        if local.preconditioned:
            self._hidden = torch.stack([images[1], local.precondition(noise.samples[1])])
        pull, jitter, image, accuracy = read(
            *(variables.extent(x, v) for v in images), local.accuracy
        )
        share = finite(np.fmax(pull, jitter) / image / 2)
        if local.preconditioned:  # By extent alone, its stiff parts would drown a soft gradient.
            pairs = zip((g, noise.samples[0], noise.images[0]), images, strict=True)
            own, least, random = read(*(problem.inner(x, v, z) for v, z in pairs))
            share = np.fmin(share, np.sqrt(np.fmax(own, least) / random))
        share = np.where(share > 0, share, problem.eps ** (1 / 3))
        size, self._quiet = np.fmax(pull, share * image), pull <= SIGNIFICANT * jitter
        self._guess = problem.column(share) * noise.moves[0]
        b = g + problem.column(share) * noise.images[0]
        del images
        fresh, solved = problem.progress.iterations == 0, np.zeros_like(mask)
        if some(fresh):  # A start that is stationary may be a saddle, however gentle.
            plain = noise.sized(variables.lengths(x, noise.images[0]), noise.directions[1])
            b = b + problem.column(fresh * share * _BELOW_NOISE) * plain
        lure = None
        if softest is not None and problem.scaling.given is None and not local.preconditioned:
            # A step along it has left too little slope there for Lanczos to meet it again.
            softest = local.project(problem.to_tangent(x, softest))
            multiple = problem.column(_BELOW_NOISE * size) / variables.extent(x, softest)
            lure = (multiple * softest * local.second_order.curvature).nan_to_num_(0, 0, 0)
            b = b + lure
        # At its floor, a gradient's rounding has a normal part as large as itself.
        b = local.project(problem.to_tangent(x, b)).where(problem.column(mask), 0)
        # A close preconditioner takes out the condition number that the descent has shown, and
        # below its few clustered eigenvalues spare products would only meet a gauge.
        shown = problem.progress.condition(problem.host_noise(local.here))
        shown = shown * (_INVERTED if problem.scaling.inverse.known else 1)
        condition = np.fmax(condition, np.where(local.close, 1, shown))
        spare = np.where(local.close, 0, effort.spare)
        noise.images = noise.moves = b.new_empty(0)  # They have served, and may be large.
        watched = noise.samples if lure is None else torch.cat([noise.samples, lure[None]])
        # Scaled, so that its squares stay in range.
        lanczos = Lanczos(local, (b / problem.column(size)).nan_to_num_(0, 0, 0), watched, mask)

        endless = near_boundary(problem, x, False)[1]  # On the way there, steps never shrink.

        def goals(lanczos: Lanczos, values: Array, vectors: Array) -> Array:
            top = largest(np.abs(values))
            counted = np.abs(values) > CLEAR * accuracy * top
            lanczos.measure_residual(values, vectors, counted)
            least = -largest(np.where(counted, -np.abs(values), -np.inf))
            step = length(np.where(counted, vectors[:, 0] / values, 0))
            # A residual is spread over the spectrum as b is, or at worst lies at its lower end.
            self._typical = np.fmax(least, np.sqrt(least / step))
            # The method or an earlier test may have met a curvature that is still to be found.
            self.complete = met = least <= CLEAR * top / condition
            least, step = np.where(met, self._typical, top / condition), size * step
            depth = max(DEPTH, _BELOW_NOISE * (problem.tol or 0)) * top
            deep, self.reliable = (
                np.minimum(problem.tolerance * least, depth) / (2 * size),
                depth / least,
            )
            deep = np.fmin(_RESIDUAL, np.fmax(deep, _BELOW_NOISE * jitter / size))
            solved[:] = lanczos.residual <= deep
            # No solve is more accurate than the model is over its step.
            rough = (step > SIGNIFICANT * deep) & ~endless
            goal = np.where(rough, np.fmax(deep, np.fmin(_RESIDUAL, step)), deep)
            # Where Lanczos is quick, a lone direction of little curvature hides best.
            bottom = np.fmin(goal, np.maximum(jitter, problem.eps) / size)
            needed = lanczos.orders * (
                np.log(bottom) / np.log(np.fmin(lanczos.residual, 1 / 2)) - 1
            )
            quick = (needed <= _QUICK) & (lanczos.orders <= 2 * _QUICK)
            goal = goal if local.preconditioned else np.where(quick, bottom, goal)
            goal = np.where(lanczos.orders < spare, np.minimum(goal, max(DEPTH, problem.eps)), goal)
            goal = np.where(fresh, np.minimum(goal, _RESIDUAL**2), goal)
            concave = values[:, :1] < -np.maximum(UNSURE * accuracy * top, SIGNIFICANT * pull)
            return np.where(concave, np.inf, goal)

        if most is None:
            most = _PRODUCTS + int(problem.progress.iterations.max())
        subspace = lanczos.run(np.full(mask.shape, _RESIDUAL), most, problem.out_of_time, goals)
        subspace.slopes *= size
        if lure is not None:
            subspace.slopes -= subspace.coordinates(lure[None])[:, 0]
        self._unresolved = local.precondition(b) * problem.column(lanczos.residual)
        return subspace, solved | (lanczos.residual == 0)

    def estimate(self, local: Local) -> Estimate:
        """At the model's point, or at one nearby."""
        problem, model, x = self.problem, self.model, local.here.x
        if local is self.local:
            steps, rest = model.steps(model.subspace.slopes), self._unresolved
        elif self.dense:
            steps, rest = model.steps(model.slopes_at(local)), None
        else:  # What is left of the gradient lies outside the Krylov space.
            steps, rest = (
                model.steps(0 * model.reach.clip(max=1)),
                local.precondition(local.here.grad),
            )
        vectors = steps.vectors
        if self._hidden is not None:  # A Krylov space of a few vectors holds little of the noise.
            vectors[2:] -= self._hidden
            gains = problem.inner(self.local.here.x, self._hidden, self.noise.samples)
            steps = steps._replace(noise_gain=steps.noise_gain + read(gains.mean(0))[0] / 2)
        if local is not self.local:
            vectors = local.project(problem.transport(self.local.here.x, x, vectors))
        elif self._guess is not None:
            vectors[:2] += self._guess
            if not some(model.concave):  # The model's gain includes that of undoing the guess.
                (slope,) = read(problem.inner(x, local.here.grad, vectors[0]))
                steps = steps._replace(gain=np.fmin(steps.gain, np.abs(slope) / 2))
        if local.offset is not None:
            vectors[:2] += local.offset
        if local.offset_noise is not None:
            vectors[2:4] += local.offset_noise
        if rest is not None:
            rest = (
                rest / problem.column(np.fmax(self._typical, model.least_curvature()))
            ).nan_to_num_(0)
            if local is self.local:  # What a solve has left is hidden from it, as noise is.
                vectors[2:] += rest / _COVER
            else:
                vectors[1] += rest
        scales = self.scales if local is self.local else Scales.at(problem.variables, x)
        if self.dense:  # Where steps are cheap, they go on until a new solve would be content.
            scales = scales._replace(own=scales.own.minimum(_anew(problem.variables, x)) / NOISE)
        return _measure(problem, local, steps._replace(vectors=vectors), scales)


def is_dense(problem: Problem, dim: int, mask: Array) -> bool:
    earned = min(2 * problem.progress.iterations[mask].max(initial=0), _MOST_DENSE)
    earned = _MOST_DENSE if problem.second_order.singular else earned
    most = max(_CHEAPLY_DENSE if problem.objective.functions.small_graph else _ALWAYS_DENSE, earned)
    return dim <= most and dim * problem.start.numel() <= MOST_NUMBERS


def _anew(variables: Variables, x: Tensor) -> Tensor:
    """The sizes that the variables would have as a start."""
    sizes = variables.sizes(x)
    if not variables.any_flat or variables.least is None:
        return sizes
    return (
        variables.along_lines(x, x)
        .maximum(variables.least)
        .clamp_max_(1)
        .where(variables.flat, sizes)
    )


def _errors(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """From the lengths of a stack of steps, that of the Newton step and what may be hidden."""
    return lengths[1], (_COVER / 2**0.5) * lengths[2].hypot(lengths[3])


def _measure(problem: Problem, local: Local, steps: Steps, scales: Scales) -> Estimate:
    space, variables, x, vectors = problem.space, problem.variables, local.here.x, steps.vectors
    lengths = variables.lengths(x, vectors)
    norms = lengths if variables.alone else space.norm(x, vectors)
    step = vectors[0]
    if variables.any_flat:  # An entry that rounding holds still has a slope that no step attains.
        step = step * ~(((x + step).to(x.dtype) == x) & variables.flat)
    (newton, hidden), resolution = _errors(lengths), scales.resolution
    error, rounding = torch.add(*_errors(norms)), 0 * steps.gain
    bound = np.zeros_like(steps.blind)
    if not space.ambient and some(spent := _is_spent(problem, local, steps.gain)):
        # The boundary of an open manifold is infinitely far in its metric. So entries measure the
        # way of the variables that are bound for it, once they have no decrease left to give.
        onward = (newton + hidden > _ONWARD * scales.scale) & ~variables.flat & space.column(spent)
        bound = read(onward.any(-1, keepdim=True))[0] > 0
    if some(bound):
        entries = _errors(vectors.abs())
        unit = scales.scale / variables.entry_scale(x)
        newton, hidden = (
            a.mul(unit).where(onward, b) for a, b in zip(entries, (newton, hidden), strict=True)
        )
        resolution = resolution * ~onward
        error = torch.add(*_errors(space.norm(x, vectors * ~onward)))
        error = error + (torch.add(*entries) * onward).amax(-1, keepdim=True)
        rounding = np.where(bound, np.inf, 0)
    hidden = hidden.maximum(resolution / 2)
    errors, own = newton + hidden, scales.own.maximum(problem.default_tol * scales.range)
    shares = [greatest_ratio(errors, unit) for unit in (scales.scale, scales.range, own)]
    shares += [greatest_ratio(a, scales.scale) for a in (lengths[0], newton, hidden)]
    error = error.maximum(resolution.amax(-1, keepdim=True) / 2)
    of_scale, of_range, of_own, extent, newton_share, noise, step_length, total = read(
        *shares, norms[0], error
    )
    # A start that an earlier solve has left at its floor must not fail by chance.
    most = np.where(problem.progress.iterations == 0, SIGNIFICANT, NOISE)
    quiet = (newton_share <= most * noise) & (steps.gain <= most**2 * steps.noise_gain + rounding)
    return Estimate(
        step, step_length, extent, steps.gain, total, of_scale, of_range, of_own, quiet, steps.blind
    )


def _is_spent(problem: Problem, local: Local, gain: Array) -> Array:
    tol, cost = problem.tolerance or problem.default_tol, problem.read(local.here).cost
    flags: Array = gain <= tol * np.abs(cost) + tol**3 * problem.progress.decrease
    return flags
