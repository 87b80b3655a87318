"""Geodesic Monte Carlo (Byrne and Girolami, 2013).

A leapfrog step is half a kick by the gradient, the exact geodesic flow, and half a kick. Each part
is reversible and keeps the volume of phase space, so the Metropolis test leaves no bias.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..manifolds._host import can_look
from ._target import State, Target, select, squared, total

#: A trajectory whose energy rises by this much has diverged.
DIVERGENCE = 1000.0
# One whose energy has risen by less than this is where the density has mass.
_ACCURATE = 1.0


class Trajectory(NamedTuple):
    """Where it diverged, `end` and `error` are those of its last good step."""

    start: State
    end: State
    #: The change of energy; inf if it diverged, and NaN if the first step left the support.
    error: Tensor
    diverged: Tensor
    #: Whether it was accurate until it met NaN, +inf or the end of the dtype's range.
    cut: Tensor
    #: The sum of the steps' velocities, and the last velocity, as distances a step.
    displacements: list[Tensor]
    velocities: list[Tensor]


def integrate(
    target: Target, start: State, steps: list[Tensor], count: int, warming: bool
) -> Trajectory:
    """`count` leapfrog steps from a random velocity, with these steps for the variables.

    Velocities are kept as distances a step. A step that differs between variables is a mass matrix.
    While `warming`, a chain that gains more than it could in equilibrium is still on its way to
    the mode, and is forgiven an error in proportion. So is the rounding of its log density, which
    is large far from the mode, and which a shorter step would not lessen.
    """
    kicks = [step * step / 2 for step in steps]
    masses = [0.25 / kick for kick in kicks]

    def kicked(velocities: list[Tensor], state: State) -> list[Tensor]:
        return list(map(torch.addcmul, velocities, kicks, state.gradients))

    def energy(velocities: list[Tensor], state: State) -> Tensor:
        kinetic = total([mass * squared(w) for mass, w in zip(masses, velocities, strict=True)])
        return kinetic - state.log_density

    state, velocities = start, target.velocities(start, steps)
    first = energy(velocities, state)
    error, good = torch.full_like(first, math.nan), torch.ones_like(first, dtype=torch.bool)
    displacements, cut = [torch.zeros_like(w) for w in velocities], ~good
    for _ in range(count):
        halfway = kicked(velocities, state)
        ends = [
            f.advance(z, w) for f, z, w in zip(target.flows, state.positions, halfway, strict=True)
        ]
        after = target.at([z for z, _ in ends], state)
        velocities = kicked([w for _, w in ends], after)
        displacements = list(map(torch.add, displacements, halfway))
        change = energy(velocities, after) - first
        if warming:
            change -= (after.log_density - start.log_density - target.entries - 10).relu() / 2
            change -= 2 * target.eps * start.log_density.abs()
        stable = good & (change < DIVERGENCE) & (change > -math.inf)
        if can_look(stable) and stable.all():
            state, error = after, change
            continue
        # A chain that has diverged rests at its last good point while the others go on.
        unstable = good & ~stable & after.log_density.isfinite()
        cut |= good & ~(after.log_density < math.inf) & ~(error > _ACCURATE)
        state, good = after.where(stable, state), stable
        error = change.where(good, error).masked_fill(unstable, math.inf)
        velocities = select(good, velocities, [torch.zeros_like(w) for w in velocities])
        if can_look(good) and not good.any():
            break
    return Trajectory(start, state, error, ~good, cut, displacements, velocities)


def metropolis(target: Target, path: Trajectory) -> tuple[State, Tensor]:
    """The next state, and which chains accepted."""
    accepted = (target.uniform(path.error).log() < -path.error) & ~path.diverged
    return path.end.where(accepted, path.start), accepted


def disconnected(target: Target) -> list[int]:
    """The factors that have two connected components, which no geodesic joins."""
    parts = zip(target.leaves, target.start.points, strict=True)
    return [i for i, (leaf, x) in enumerate(parts) if len(leaf._components(x)) > 1]


def reflect(target: Target, state: State, factor: int) -> State:
    """A Metropolis step that proposes to move some points of a factor to the other component."""
    flow, positions = target.flows[factor], list(state.positions)
    z = positions[factor]
    batch = z.shape[: z.ndim - flow.rank]
    chosen = target.uniform(z.new_empty(*batch, *[1] * flow.rank)) * batch[1:].numel() < 0.5
    positions[factor] = flow.reflected(z, target.noise(z)).where(chosen, z)
    proposal = target.at(positions, state)
    gain = (
        proposal.log_density
        - state.log_density
        + total([squared(0 * g) for g in proposal.gradients])
    )
    return proposal.where((target.uniform(gain).log() < gain) & gain.isfinite(), state)
