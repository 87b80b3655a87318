"""The Newton step from a point, and whether it is negligible."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._hessian import Operator
from ._objective import Sample
from ._truncated_cg import Solution, truncated_cg
from .problem import Problem

# The solve must shrink each variable's residual to the first share of its gradient, and goes on to
# the second if it may.
_NEEDED, _WISHED = 1e-3, 1e-9
_QUICK, _EXTRA = 8, 24


class Tolerances(NamedTuple):
    """What counts as negligible."""

    #: A decrease of the cost.
    decrease: Tensor
    #: For each variable, a distance, and one that is negligible whatever it does to the cost.
    distance: Tensor
    resolution: Tensor
    #: For each variable, a slope that could hide little decrease even if it lasted a long way.
    slope: Tensor


class NewtonStep(NamedTuple):
    step: Tensor
    #: Whether the solve reached its goal; if not, more may be left than the step shows.
    solved: Tensor
    #: Where the cost clearly curves down, pᵀHp for the direction p that is then in `step`; else 0.
    concavity: Tensor
    #: What was added to each variable's curvature.
    shift: Tensor


def newton_step(
    problem: Problem,
    here: Sample,
    hessian: Operator,
    tolerances: Tolerances,
    mask: Tensor,
    spare: Tensor,
) -> NewtonStep:
    """Solve Hs = −g by conjugate gradients, with up to `spare` products more than are needed.

    Close to a set of equivalent minima, H is singular or slightly indefinite. So each variable's
    slope over its size is added to its curvature, which keeps convergence quadratic.

    The solve starts from a random vector of negligible length. So it cannot end without meeting a
    direction of clearly negative curvature, even where the gradient has no part along that.
    """
    x, variables, curvature = here.x, problem._variables, problem._hessian.curvature
    sizes = variables.sizes(x)
    share = (tolerances.decrease / (curvature * variables.count)).sqrt()
    slack = share.minimum(tolerances.distance).maximum(tolerances.resolution)
    slopes = variables.lengths(x, here.grad)
    slack = slack.maximum(slopes / curvature)
    slack = slack.where(slack > 0, problem.eps * sizes)
    # With equal lengths it could be an eigenvector, as (1, −1) is at the saddle of xy.
    guess = (0.1 * slack * variables.uneven_directions(x, 0)).where(mask, 0)
    # A variable's residual cannot fall below the rounding of the others.
    root = curvature.sqrt()
    unit = root * (root * slack).maximum(1e-10 * (root * slack).amax(-1, keepdim=True))
    # In float32 the test comes sooner, when the gradient hides more.
    needed = (tolerances.slope / unit).clamp(
        _WISHED, _NEEDED if problem.eps < 1e-10 else _NEEDED / 30
    )
    enough, beyond, products = problem.column(False), problem.column(0), 0

    def reached(residual: Tensor) -> Tensor:
        nonlocal enough, beyond, products
        left = (variables.lengths(x, residual) / unit).where(sizes > 0, 0)
        enough = enough | ((left <= needed) | (sizes == 0)).all(-1, keepdim=True)
        beyond, products = beyond + enough, products + 1
        # Where the solve was quick, a deeper one is cheap, and a lone flat direction hides best.
        allowed = spare + _EXTRA * (products - beyond < _QUICK)
        return (left.amax(-1, keepdim=True) <= _WISHED) | (beyond > allowed)

    shift = 2 * problem.eps * curvature + (slopes / sizes).where(sizes > 0, 0)

    def shifted(v: Tensor) -> Tensor:
        return hessian(v) + shift * v

    found = truncated_cg(
        problem,
        x,
        shifted,
        -here.grad - shifted(guess),
        mask,
        goal=reached,
        max_products=20 + (1000 + 4 * problem.iterations).clamp_max(20 * problem._space.most_dim),
    )
    step, p = guess + found.step, found.direction
    # Along a direction without positive curvature, go as far as its absolute value suggests.
    slope, longest = problem.inner(x, here.grad, p), 1 / variables.extent(x, p)
    onward = (slope / found.curvature).abs().nan_to_num(0).minimum(longest)
    downhill = torch.where(slope > 0, -p, p)
    step = step + (onward * downhill).where(found.flat, 0)
    concave, p, form = _way_down(problem, x, shifted, found)
    p = p * torch.where(problem.inner(x, here.grad, p) > 0, -1, 1)
    length = 0.25 / variables.extent(x, p)
    step, concavity = (length * p).where(concave, step), (form * length**2).where(concave, 0)
    return NewtonStep(step.where(mask, 0), found.solved | found.flat | enough, concavity, shift)


def _way_down(
    problem: Problem, x: Tensor, hessian: Operator, found: Solution
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the curvature is negative beyond doubt, a direction p in which it is, and pᵀHp.

    Conjugate gradients end at the first direction that curves down at all, however little. It is
    rich in the least eigenvector, so a second, shifted solve from it soon shows if that is worse.
    """
    doubt = 10 * problem._hessian.accuracy.clamp_min(problem.eps**0.5) * problem._hessian.curvature
    p, curvature = found.direction, found.curvature
    clear = found.flat & (curvature < -problem.inner(x, doubt * p, p))
    again = truncated_cg(
        problem,
        x,
        lambda v: hessian(v) + doubt * v,
        doubt * p,
        found.flat & ~clear,
        goal=0.1,
        max_products=10,
    )
    q = again.direction
    form = again.curvature - problem.inner(x, doubt * q, q)
    return clear | again.flat, q.where(again.flat, p), form.where(again.flat, curvature)
