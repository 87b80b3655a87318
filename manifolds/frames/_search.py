"""The search for a shortest geodesic from the first p axes to a frame, on the Stiefel manifold.

The first guess is from the iteration of Zimmermann (2017) for the canonical metric, which shortens
a rotation that takes one frame to the other. Levenberg–Marquardt steps then aim it at the target.
Near a half turn several geodesics compete, so there the shortest from many starts is taken.
"""

import math

import torch
from torch import Tensor

from .._linalg.angles import rotation_exp, rotation_log
from .._linalg.factorisations import svdvals
from .._linalg.polar import orient, polar, q_factor
from .._linalg.products import identity, length, matmul, skew
from ._aim import Aim, Derivative, weighted

_GUESSES, _MOST_STEPS, _MOST_INNER_STEPS = 6, 50, 40
_STARTS, _MOST_ROUNDS = 12, 8
# Bounds on a velocity's spectral norm, from trials and not from a theorem: no geodesic below 3.1
# was beaten. Above the first there is one round of starts, and above the second there are more.
_NEAR_HALF_TURN, _HALF_TURN = 2.8, math.pi + 1e-6
_MOST_ENTRIES = 2**15


def shortest(target: Tensor, weight: float) -> Tensor:
    """The velocity that leads to each frame of a batch; NaN for one that is not finite."""
    rows, p = target.shape[-2:]
    known = length(target, 2).isfinite()
    velocity, targets = torch.full_like(target, math.nan), target[known]
    if len(targets):
        pieces = polar(targets).split(max(_MOST_ENTRIES // (rows * p), 1))
        velocity[known] = torch.cat([_shortest(piece, weight) for piece in pieces])
    return velocity


def _shortest(target: Tensor, weight: float) -> Tensor:
    rest = _completion(target)
    velocity, least = _aimed(_first_guess(target, rest), target, weight)
    doubtful = least.isinf() | (svdvals(velocity)[:, 0] > _NEAR_HALF_TURN)
    generator = torch.Generator().manual_seed(0)  # So every pair has the same starts in any batch.
    for _ in range(_MOST_ROUNDS):
        if not doubtful.any():
            break
        (which,) = doubtful.nonzero(as_tuple=True)
        guesses = _scattered_guesses(target[which], rest[which], weight, generator)
        found, lengths = _aimed(guesses.flatten(0, 1), target[which].repeat(_STARTS, 1, 1), weight)
        for other, size in zip(found.view_as(guesses), lengths.view(_STARTS, -1), strict=True):
            shorter = size < least[which] * (1 - 1e-13)  # Rounding breaks no tie.
            velocity[which[shorter]], least[which[shorter]] = other[shorter], size[shorter]
        doubtful = least.isinf() | (svdvals(velocity)[:, 0] > _HALF_TURN)
    if least.isinf().any():
        raise ValueError(
            f"log on the Stiefel manifold did not converge from any of {_STARTS * _MOST_ROUNDS} "
            f"starts, for {least.isinf().sum()} of the pairs; they are too far apart"
        )
    return velocity


def _completion(target: Tensor) -> Tensor:
    """The further columns that make `target` the rotation nearest to the identity."""
    p, real = target.shape[-1], not target.is_complex()
    square = torch.nn.functional.pad(target, (0, target.shape[-2] - p))
    rotation = torch.cat([target, q_factor(square)[..., p:]], -1)
    rest = (orient(rotation) if real else rotation)[..., p:]
    return matmul(rest, polar(rest[..., p:, :].mH, proper=real))


def _generator(first: Tensor, rest: Tensor) -> Tensor:
    rotation = torch.cat([first, rest], -1)
    return rotation_log(rotation - identity(rotation))


def _first_guess(target: Tensor, rest: Tensor) -> Tensor:
    p = target.shape[-1]
    for _ in range(_GUESSES):
        generator = _generator(target, rest)
        rest = matmul(rest, rotation_exp(-generator[..., p:, p:]))
    return generator[..., :p]


def _scattered_guesses(
    target: Tensor, rest: Tensor, weight: float, generator: torch.Generator
) -> Tensor:
    """Velocities from other rotations that lead there: both blocks of columns are turned."""
    rows, p = target.shape[-2:]
    noise = torch.randn(_STARTS, 1, rows, rows, dtype=target.dtype, generator=generator)
    turns = skew(noise.to(target.device)) * (8 / math.sqrt(rows))
    first = matmul(target, rotation_exp((2 * weight - 1) * turns[..., :p, :p]))
    whole = _generator(first, matmul(rest, rotation_exp(turns[..., p:, p:])))
    return weighted(whole[..., :p], 1 / (2 * weight))


def _aimed(velocity: Tensor, target: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """For a list of guesses and their targets: the velocity found, and its length or inf.

    Every step is taken, even one that misses by more. Near the cut locus the velocities that almost
    hit lie along a curve, which steps that must gain each time could only creep along.
    """
    rows, p = target.shape[-2:]
    start = torch.eye(rows, p, dtype=target.dtype, device=target.device)
    goal, root = 8 * rows * torch.finfo(target.dtype).eps, math.sqrt(weight)
    enough = 16 * goal  # If a step gains nothing.
    best, least = velocity.clone(), torch.full_like(length(target, 2), math.inf)
    active = torch.arange(len(target), device=target.device)
    for _ in range(_MOST_STEPS):
        aim = Aim(velocity, weight)
        miss = aim.seen_from_end(target[active]) - start
        error = length(miss, 2)
        better = error < least[active]
        best[active[better]], least[active[better]] = velocity[better], error[better]
        going = error > torch.where(better, goal, enough)
        if not going.any():
            break
        error = error.view(-1, 1, 1)
        damping, accuracy = error.clamp_min(goal).square() / 20, error.clamp(1e-6, 0.01)
        step = Derivative(aim).solve(weighted(miss, root), damping, accuracy, _MOST_INNER_STEPS)[0]
        step = weighted(step / length(step, 2, keepdim=True).clamp_min(1), 1 / root)
        velocity, active = (velocity + step)[going], active[going]
    return best, torch.where(least <= enough, length(weighted(best, root), 2), math.inf)
