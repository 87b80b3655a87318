"""The evidence on whether a point is a minimum."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._newton_step import Tolerances, newton_step
from ._objective import Sample
from ._space import dot
from .line_search import LineSearch
from .problem import Problem


class Outcome(NamedTuple):
    """What came of a search along a Newton step that was not negligible."""

    sample: Sample
    #: Whether the cost fell beyond its noise: in this search, and since the test before.
    fell: Tensor
    progress: Tensor
    #: Whether rounding accounts for what is left, and whether it nearly does.
    at_floor: Tensor
    near_floor: Tensor
    #: Whether the promised decrease is less than the cost's noise.
    invisible: Tensor
    #: Whether the gradient is smaller than before.
    flatter: Tensor


class Probe:
    """The Newton step at `here`, judged variable by variable.

    It is `negligible` if it promises less than `share`² of the cost, or than the cost's rounding,
    and in each variable less than a move by `share` of that variable's range would cost. The range
    of an entry in flat space is the way that it has come, or its size up to 1, so that a far origin
    plays no part. A variable is excused if its step is below its resolution.
    """

    def __init__(
        self,
        problem: Problem,
        here: Sample,
        mask: Tensor,
        tol: float,
        share: float,
        total: Tensor,
        spare: Tensor,
    ) -> None:
        self.problem, self.here, self.tol = problem, here, tol
        x, variables, eps = here.x, problem._variables, problem.eps
        self.hessian = hessian = problem._equilibrate(here, mask)
        self.curvature, self.sizes = problem._hessian.curvature, variables.sizes(x)
        self.slopes, travel = variables.lengths(x, here.grad), variables.travel(x)
        self.way = way = variables.spanned(x, travel)
        self.ranges = self.sizes.where(~variables.flat, self.sizes.minimum(way.clamp_min(1)))
        self.rounding, self.units = self._rounding(here), variables.directions(x, 0)
        self.resolution = variables.resolution(x)
        tolerances = Tolerances(
            (self.rounding / 2).maximum(share**2 * here.cost.abs()),
            share * self.ranges + tol * torch.where(variables.flat, self.sizes, way),
            2 * self.resolution,
            max(tol, eps) * here.cost.abs() / self.sizes,
        )
        self.newton = newton_step(problem, here, hessian, tolerances, mask, spare)
        step = self.newton.step
        lengths = variables.lengths(x, step)
        whole, self.extent = problem.inner(x, here.grad, step).abs() / 2, problem.extent(x, step)
        # A cost that tends to zero never reaches its rounding, so a step within tolerance will do.
        # An entry that tends to zero too has only the way that it has come to be compared with.
        near, fine = variables.spanned(x, travel.clamp_max(1)), max(tol, eps)
        own = self.sizes.where(~variables.flat, near.minimum(variables.spanned(x, x.abs())))
        # A whole matrix of low rank that shrinks is more often small data than a zero.
        zero = (fine**1.5 * near).where(variables.flat, fine**2.5 * near)
        vanished = (fine * own + zero) * (whole <= fine**2 * total)
        self.excused = lengths <= tolerances.resolution + vanished
        self.promised = problem.inner(x, here.grad, step * ~self.excused).abs() / 2
        #: The move of each variable that would cost what its step promises.
        self.errors = ((self.slopes * lengths).minimum(2 * self.promised) / self.curvature).sqrt()
        #: What the step promises, with the variables that are excused.
        self.whole = whole
        self.sound = self.newton.solved & (self.newton.concavity == 0)
        # Near the minimum the step is so accurate that it may be a little longer.
        leeway = 3 if share < 1e-3 else 1
        # A variable's curvature is that of its stiffest directions, so its step is bounded too,
        # but for the part that the gradient's rounding makes along a flat direction.
        drift = 8 * tolerances.resolution * self.curvature / self.newton.shift
        excess = (self.errors / leeway).maximum(
            (lengths - drift) / min(30, fine**0.5 / max(share, eps))
        )
        self.settled = self._everywhere(excess <= tolerances.distance)
        # A step far longer than slope over curvature runs along a flat direction, whose slope only
        # the shift has balanced. That slope may last for the variable's whole range.
        along_flat = (lengths - 1000 * self.slopes / self.curvature).clamp_min(0)
        self._unexplained = self.total(
            (self.newton.shift * along_flat).minimum(self.slopes) * self.ranges
        )
        floor = self.rounding + whole + fine**3 * total
        # A cost that has vanished beyond the tolerance has nothing left to hide.
        gone = here.cost.abs() < 1e-3 * fine**2 * total
        self._explained = (10 * share**2 * here.cost.abs() + 32 * floor).where(~gone, torch.inf)
        self.negligible = self.sound & self.settled & (self.promised <= tolerances.decrease)
        self.negligible &= self._unexplained <= self._explained
        self.scale = self.total(self.curvature * self.sizes**2)

    def total(self, values: Tensor) -> Tensor:
        """The sum of a number for each variable."""
        return self.problem.inner(self.here.x, values * self.units, self.units)

    def stretched(self, v: Tensor, lengths: Tensor, share: float = 1) -> Tensor:
        """The multiple of `v` that moves no variable by more than this share of its length."""
        shares = (self.problem._variables.lengths(self.here.x, v) / lengths).nan_to_num(0)
        return (share * v / shares.amax(-1, keepdim=True)).nan_to_num(0, 0, 0)

    def _everywhere(self, holds: Tensor) -> Tensor:
        return torch.all(holds | self.excused, -1, keepdim=True)

    def _rounding(self, sample: Sample) -> Tensor:
        """That of the cost, and its change as rounding takes a point off the manifold."""
        curved = sample.x.abs().where(~self.problem.flat_entries, 0)
        return self.problem.eps * (sample.cost.abs() + dot(sample.egrad.abs(), curved))

    def _steepness(self, sample: Sample) -> Tensor:
        return self.problem.inner(sample.x, sample.grad, sample.grad / self.curvature)

    def confirm(self, mask: Tensor, fresh: Tensor) -> tuple[Tensor, Tensor, Sample]:
        """Which problems in `mask` have converged, which have not after all, and better points.

        The cost must not be lower further along the step, as it is past a point of inflection.
        A start whose gradient is within tolerance stays as it is.
        """
        problem, here, step = self.problem, self.here, self.newton.step
        if not mask.any():
            return mask, mask, here
        far, beyond = self._look_further(mask)
        refuted = mask & (beyond < here.cost - 32 * self.rounding - 4 * self.whole)
        within = self._everywhere(self.slopes <= 10 * self.tol * self.curvature * self.sizes)
        if not (moving := refuted | (mask & ~(fresh & within))).any():
            return mask, refuted, here
        trial = problem.sample(problem.retract(here.x, far.where(refuted, step) * moving))
        level = trial.cost <= here.cost + problem.noise(here) + problem.eps * self.scale
        better = trial.cost.isfinite() & level & (self._steepness(trial) < self._steepness(here))
        refuted = refuted & trial.cost.isfinite() & (trial.cost < here.cost)
        return mask & ~refuted, refuted, trial.where(moving & (better | refuted), here)

    def _look_further(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """A longer step in the same direction, and the cost there.

        The opposite one is tried too if the gradient is zero, or is the user's and may be wrong.
        """
        problem, x = self.problem, self.here.x
        long = self.sizes.maximum(self.way * problem.flat_entries)
        still = (self.slopes == 0).all(-1, keepdim=True)
        far = torch.where(still, long * self.units, self.newton.step)
        far = self.stretched(far, long, problem.eps**0.25) * mask
        beyond = problem.cost(problem.retract(x, far))
        both = mask & (still | (not problem._objective.functions.automatic))
        if not both.any():
            return far, beyond
        behind = problem.cost(problem.retract(x, -far))
        turn = both & (behind < beyond)
        return torch.where(turn, -far, far), behind.where(turn, beyond)

    def descend(self, mask: Tensor, earlier: Tensor) -> Outcome:
        """Search along the step; `earlier` is the cost after the test before."""
        problem, here, newton = self.problem, self.here, self.newton
        noise, slope_noise = self._measure_noise(mask)
        # The slope of a part that rounding will undo would mislead the search.
        variables, x = problem._variables, here.x
        kept = variables.lengths(x, newton.step) > self.resolution / 4
        d = torch.where(
            variables.flat, (x + newton.step).to(x) - x.to(slope_noise), newton.step * kept
        )
        slope = problem.inner(here.x, here.grad, d) + newton.concavity / 2
        t = (1 / problem.extent(here.x, d)).clamp_max(1)
        sample, taken = LineSearch()(problem, here, d, slope, t, mask)
        noise = noise + 4 * self.rounding
        fell, invisible = sample.cost < here.cost - noise, self.promised <= noise
        escaped = (newton.concavity < 0) & (taken > 0)
        rounded = self._everywhere(self.slopes <= 4 * slope_noise)
        nearly = self._everywhere(self.slopes <= 64 * slope_noise)
        close = self._everywhere(self.errors <= 100 * problem.eps**0.5 * self.ranges)
        resolved = newton.solved & (self._unexplained <= self._explained + 4 * noise)
        return Outcome(
            sample,
            fell,
            progress=sample.cost < earlier - noise,
            at_floor=resolved & ~escaped & (rounded | (invisible & self.settled & self.sound)),
            near_floor=resolved & (nearly | (invisible & close)),
            invisible=invisible,
            flatter=self._steepness(sample) < self._steepness(here),
        )

    def _measure_noise(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """What moving the point by a few roundings does to the cost, and to each variable's slope.

        The line search is told of the first.
        """
        problem, here, variables = self.problem, self.here, self.problem._variables
        x, eps = here.x, problem.eps
        unit = self.resolution.maximum(eps * self.sizes.clamp_max(1))
        noise = problem.column(0)

        def near(seed: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
            move = lengths * variables.directions(x, seed) * mask
            there = problem.sample(problem.retract(x, move))
            error = there.cost - here.cost - dot(there.egrad + here.egrad, there.x - x) / 2
            change = problem.transport(there.x, x, there.grad) - here.grad
            return 2 * error.abs().nan_to_num(0, 0), variables.lengths(
                x, change.nan_to_num(0, 0, 0)
            )

        # A variable that will not move adds nothing to the cost's noise, only to the slopes'.
        slope_noise = near(3, 4 * unit)[1]
        for seed, roundings in enumerate((2, 3, 5)):
            error, change = near(seed, roundings * unit * ~self.excused)
            noise, slope_noise = noise.fmax(error), slope_noise.fmax(change)
        if problem._objective.functions.differenced:
            # A cost that cancels moves in jumps, which a short move misses and differences do not.
            for seed in range(3):
                noise = noise.fmax(near(seed, 3 * eps**0.5 * self.sizes.clamp_max(1))[0])
        problem._measured_noise, problem._measured_at = noise, here.cost
        # At a kink the gradient jumps, however short the move.
        smooth = 0.1 * problem._hessian.accuracy.clamp_min(eps**0.5) * self.curvature * self.sizes
        return noise, slope_noise.where(slope_noise <= smooth + 100 * self.curvature * unit, 0)
