"""Effective samples a second, against geoopt's RHMC, each with its best number of chains.

Our time includes the warm-up from random points. geoopt starts from our draws, and the search for
its chains, step size and number of steps is not timed. Its draws count in full, however biased.
The bias is that of the mean log density, in standard deviations.
"""

import contextlib
import functools
import math
import time
import warnings

import geoopt
import numpy as np
import torch
from scipy import integrate, special

import manopt

from . import timing

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz

WARMUP, DRAWS, CHAINS = 50, 200, (32, 128, 512, 2048)
HEADER = (
    "| Density | Peer's chains | Steps × size | Peer's ESS/s | Peer's bias "
    "| Our chains | Our ESS/s | Our bias | Ratio |\n| --- |" + " ---: |" * 8
)


def von_mises_fisher_mean(n, kappa):
    return kappa * special.ive(n / 2, kappa) / special.ive(n / 2 - 1, kappa)


def matrix_fisher_mean(a, b, c):
    """The slope in t of the log normaliser, for the concentrations t(a, b, c) on SO(3)."""

    def log_normaliser(t):
        def density(u):
            bessel = special.i0(t * (a - b) * (1 - u) / 2) * special.i0(t * (a + b) * (1 + u) / 2)
            return bessel * math.exp(t * c * u)

        return math.log(integrate.quad(density, -1, 1)[0])

    return (log_normaliser(1.0001) - log_normaliser(0.9999)) / 0.0002


# The log density weighs the diagonal entries. With each set of weights goes its exact mean.
WORKLOADS = {
    "von Mises–Fisher in R¹⁰": (manopt.Sphere(10), [20], von_mises_fisher_mean(10, 20)),
    "matrix Fisher on SO(3)": (
        manopt.SpecialOrthogonal(3),
        [10, 5, 2],
        matrix_fisher_mean(10, 5, 2),
    ),
    "matrix Fisher on 10 × 3 frames": (
        manopt.Stiefel(10, 3),
        [20, 0, 0],
        von_mises_fisher_mean(10, 20),
    ),
}


def statistics(log_density, draws):
    """The log density and two entries, each of shape (chains, draws)."""
    entries = draws.flatten(2)
    return torch.stack([log_density(draws), entries[..., 1], entries[..., -1]]).cpu().numpy()


def effective(values):
    """The least effective sample size, without the one that even a chain at rest is given."""
    return min(arviz.ess(v, method="mean") for v in values) - values.shape[1]


def quickly_effective(values):
    """The same from the correlation at lag 1, which a short run can tell."""
    jumps = np.square(np.diff(values)).mean((1, 2)) / (2 * values.var((1, 2)) + 1e-300)
    return values[0].size * (jumps / np.maximum(2 - jumps, 1)).min()


def ours(manifold, log_density, device):
    def timed(chains, draws, warmup):
        x0 = manifold.random_point(chains, dtype=torch.float64, device=device)
        began = time.perf_counter()
        result = manopt.sample(log_density, manifold, x0, draws, warmup=warmup)
        timing.wait(device)
        return result, time.perf_counter() - began

    # Our chains do not affect each other's quality, so the cheapest a chain are the best.
    return timed(min(CHAINS, key=lambda chains: timed(chains, 8, 0)[1] / chains), DRAWS, WARMUP)


def theirs(log_density, pool, setting, least, seconds):
    """A run's statistics and time. RHMC takes canonical frames, but none of geoopt's spheres."""
    chains, count, duration = setting
    start = pool[torch.randperm(len(pool))[:chains]]
    x = geoopt.ManifoldParameter(start.view(chains, start.shape[1], -1), geoopt.CanonicalStiefel())
    sampler, draws = geoopt.samplers.RHMC([x], duration / count, count), []
    began = time.perf_counter()
    while len(draws) < least or time.perf_counter() - began < seconds:
        with contextlib.suppress(OverflowError):  # From a large fall of energy: an acceptance.
            sampler.step(lambda: log_density(x.view(start.shape)).sum())
        draws.append(x.detach().view(start.shape).clone())
    spent = (time.perf_counter() - began) / len(draws)
    kept = torch.stack(draws[len(draws) // 5 :], 1)  # It drifts to a law of its own.
    return statistics(log_density, kept), spent * kept.shape[1]


def best_settings(run_theirs):
    """The two best of a climb over chains, steps and a trajectory's duration."""
    rates, best = {}, (16, 8, 0.25)
    while True:
        chains, count, duration = best
        for setting in (
            best,
            *((min(max(int(chains * f), 1), 1024), count, duration) for f in (1 / 4, 4)),
            *((chains, math.ceil(count * f), duration) for f in (1 / 2, 2)),
            *((chains, math.ceil(count * f), duration * f) for f in (1 / 2, 2)),
            # All chains share one Metropolis test, so more of them need shorter steps.
            (min(chains * 4, 1024), count * 2, duration),
        ):
            if setting not in rates:
                values, seconds = run_theirs(setting, 20, 0.2)
                rates[setting] = quickly_effective(values) / seconds
        ranked = sorted(rates, key=rates.get, reverse=True)
        if ranked[0] == best:
            return ranked[:2]
        best = ranked[0]


def row(title, device):
    manifold, diagonal, mean = WORKLOADS[title]
    weights = (torch.eye(manifold.shape[0], len(diagonal)) * torch.tensor(diagonal)).flatten()
    weights = weights.to(device, torch.float64)

    def log_density(x):
        return x.flatten(-len(manifold.shape)) @ weights

    result, seconds = ours(manifold, log_density, device)
    values = statistics(log_density, result.samples)
    size, spread = effective(values), values[0].std()
    bias = abs(values[0].mean() - mean) / spread
    timing.require(bias < 5 / size**0.5, f"{title} has a bias of {bias:.3f}")

    run_theirs = functools.partial(theirs, log_density, result.samples[:, ::4].flatten(0, 1))
    runs = [(setting, *run_theirs(setting, 100, 2)) for setting in best_settings(run_theirs)]
    rate, (chains, count, duration), peers_mean = max(
        (effective(drawn) / spent, setting, drawn[0].mean()) for setting, drawn, spent in runs
    )
    return (
        f"| {title} | {chains} | {count} × {duration / count:.2g} | {rate:,.0f} "
        f"| {abs(peers_mean - mean) / spread:.3f} | {len(result.samples)} | {size / seconds:,.0f} "
        f"| {bias:.3f} | {size / seconds / rate:.1f} |"
    )


def run(device):
    torch.manual_seed(0)
    np.random.seed(0)  # For geoopt's Metropolis test.
    yield HEADER
    for title in WORKLOADS:
        yield row(title, device)
