"""The entry point, and the loop."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._looping import progress_bar
from .._start import admit, as_manifold, label, read_point
from ..manifolds import Manifold
from ..manifolds._inputs import HALF, choice, flag, integer, no_autocast, number, positive
from ..manifolds._volume import MEASURES, Measure
from ..manifolds.base import Point
from ..manifolds.product import leaves_of, unflatten
from ._hmc import disconnected, integrate, metropolis, reflect
from ._mixing import DISAGREEMENT, disagreement, r_hat
from ._target import State, Target
from ._tuning import Tuning
from .result import SampleResult


def sample(
    log_density: Callable[[Point], Any],
    manifold: Manifold,
    x0: Point,
    num_samples: int,
    *,
    measure: Measure | None = None,
    method: str = "hmc",
    warmup: int = 300,
    target_acceptance: float = 0.8,
    max_steps: int = 256,
    progress: bool = False,
    generator: torch.Generator | None = None,
) -> SampleResult:
    """Draw `num_samples` points a chain from a density on `manifold`.

    `log_density` need not be normalised. The shape of its value is a batch of independent chains,
    and `x0` begins with those axes.

    `measure` says what the density is with respect to: the "entries" of a point, as in
    `torch.distributions`, or the Riemannian "volume". It is required where the two give different
    laws, as on `Positive`, `Simplex`, `SPD` and in hyperbolic space.

    The method is Hamiltonian Monte Carlo along exact geodesics, with a Metropolis test. On
    `Simplex` they are the straight lines of the log ratios. The first `warmup` iterations are not
    kept. They adapt a scale for each variable, a step size that is accepted at the rate
    `target_acceptance`, and a number of steps of at most `max_steps`.

    A manifold on which the draws would be biased raises `NotImplementedError`. An exception that
    ends the run, Ctrl-C too, carries the draws so far as `result`, and the last point as `x`.
    """
    manifold = as_manifold(manifold)
    if not callable(log_density):
        raise TypeError(f"log_density must be callable, got {type(log_density).__name__}")
    choice("measure", measure, MEASURES)
    choice("method", method, ("hmc",))
    num_samples, warmup = integer("num_samples", num_samples, 1), integer("warmup", warmup, 0)
    acceptance = number("target_acceptance", positive("target_acceptance", target_acceptance), 1)
    max_steps, progress = integer("max_steps", max_steps, 1), flag("progress", progress)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r}")

    with torch.inference_mode(False), torch.no_grad():
        start = [x.clone() for x in read_point(manifold, x0, "x0")]
        for (path, _), x in zip(leaves_of(manifold), start, strict=True):
            if x.dtype in HALF:
                raise TypeError(f"{label('x0', path)} must be float32 or float64, got {x.dtype}")
        with no_autocast(start[0]):
            target = Target(log_density, manifold, admit(manifold, start, "x0"), measure, generator)
            tuning = Tuning(target, warmup, acceptance, max_steps)
            target.check([scale / 2 for scale in tuning.scales])
            run = _Run(target, tuning, num_samples)
            try:
                with progress_bar(warmup + num_samples, progress) as advance:
                    for iteration in range(warmup + num_samples):
                        run.iterate(iteration)
                        advance(1)
            except BaseException as error:
                result = run.result()
                with contextlib.suppress(AttributeError):
                    error.x, error.result = result.x, result  # type: ignore[attr-defined]
                raise
            return run.result()


class _Tally(NamedTuple):
    draws: int
    steps: int
    accepted: Tensor
    diverged: Tensor
    cut: Tensor


class _Run:
    def __init__(self, target: Target, tuning: Tuning, num_samples: int) -> None:
        self.target, self.tuning, self.state = target, tuning, target.start
        self.disconnected = disconnected(target)
        self.stores = [x.new_empty(len(x), num_samples, *x.shape[1:]) for x in _kept(self.state)]
        zeros = torch.zeros_like(self.state.log_density, dtype=torch.int64)
        # Replaced as a whole, so that an interrupt finds the counts in agreement.
        self.tally = _Tally(0, 0, zeros, zeros, zeros)

    def iterate(self, iteration: int) -> None:
        target, tuning = self.target, self.tuning
        steps, count = tuning.jittered(iteration)
        path = integrate(target, self.state, steps, count, iteration < tuning.warmup)
        self.state, accepted = metropolis(target, path)
        for factor in self.disconnected:
            self.state = reflect(target, self.state, factor)
        if iteration < tuning.warmup:
            tuning.adapt(iteration, path, count)
            return
        if iteration == tuning.warmup:
            self._require_digits()
        old = self.tally
        for store, x in zip(self.stores, _kept(self.state), strict=True):
            store[:, old.draws] = x
        counts = old.accepted + accepted, old.diverged + path.diverged, old.cut + path.cut
        self.tally = _Tally(old.draws + 1, old.steps + count, *counts)

    def _require_digits(self) -> None:
        """The Metropolis test compares differences of the log density with 1."""
        size = self.state.log_density.abs().median().item()
        if size * self.target.eps > 0.5:
            raise ValueError(
                f"log_density has the size {size:.3g} after warm-up, so its rounding hides the "
                "changes that the Metropolis test needs. Take any large constant out of it, or "
                "use float64. If it has none, start nearer to the mode, and check that the "
                "density has a finite integral"
            )

    def result(self) -> SampleResult:
        draws, steps, accepted, diverged, _ = self.tally
        *samples, values = (store[:, :draws].contiguous() for store in self.stores)
        acceptance = accepted.to(values.dtype) / draws
        return SampleResult(
            samples=unflatten(self.target.manifold, samples),
            log_density=values,
            acceptance=acceptance,
            divergences=diverged,
            steps=steps / max(draws, 1),
            x=self.target.as_point(self.state.points),
            message=self._message(acceptance, samples, values),
        )

    def _message(self, acceptance: Tensor, samples: list[Tensor], values: Tensor) -> str:
        notes, tuning = [], self.tuning
        if cut := int(self.tally.cut.sum()):
            notes.append(
                "Trajectories that met a log density of NaN or +inf, or left the range of the "
                f"dtype: {cut}. The law of the draws is cut off there. Where the density is 0, "
                "return -inf; otherwise look for an overflow, or use float64."
            )
        if diverged := int(self.tally.diverged.sum()) - cut:
            notes.append(
                f"Trajectories diverged: {diverged}. That is harmless at an edge of the density's "
                "support; otherwise chains may miss a narrow region, so raise target_acceptance."
            )
        if self.tally.draws >= 20 and (stuck := int((acceptance < 0.2).sum())):
            notes.append(f"Chains that rejected most trajectories: {stuck}. Raise warmup.")
        if self.tally.draws >= 20 and (note := self._unmixed(samples, values)):
            notes.append(note)
        if tuning.length > max(0.8 * tuning.max_steps, 8):
            notes.append(
                "Trajectories are cut short by max_steps, so chains mix slowly. Raise it, or "
                "decorrelate the variables; and check that the density has a finite integral, and "
                "that its gradient is not NaN in places, as from the unused side of torch.where."
            )
        return " ".join(notes)

    def _unmixed(self, samples: list[Tensor], values: Tensor) -> str:
        # The floor is for a constant density, whose values differ by rounding alone.
        if (ratio := r_hat(values, 1e-4).item()) > DISAGREEMENT:
            return (
                f"The log density differs between chains or drifts (R-hat {ratio:.3g}), so the "
                "draws do not represent one density yet. Raise warmup, and look for several modes."
            )
        for i, (path, leaf) in enumerate(leaves_of(self.target.manifold)):
            if ratio := disagreement(leaf, samples[i], i in self.disconnected):
                return (
                    f"The draws of {label('x', path)} differ between chains or drift (R-hat "
                    f"{ratio:.3g}), so the chains have not mixed. If they sit in separate modes or "
                    "components, the share of the draws in each is not its probability; otherwise "
                    "draw more."
                )
        return ""


def _kept(state: State) -> list[Tensor]:
    return [*state.points, state.given]
