"""Solves seeded problems whose minimisers are known, and judges what each result claims.

    python tests/known_optima.py 0 900           a table for the seeds from 0 to 899
    python tests/known_optima.py 0 900 --kind plateau --method cg
    python tests/known_optima.py 417             that seed alone, in full

A seed decides the kind, the size, the dtype, the batch and the method.
"""

import argparse
import collections
import math
from typing import NamedTuple

import composite_costs
import hard_costs
import numpy as np
import torch

import manopt

KINDS = (*hard_costs.KINDS, "composite")
SMALL, LARGE = (2, 3, 5, 8, 13, 30), (60, 60, 60, 120, 120, 120, 250, 500)
#: For each method: the iterations that it gets, and the condition number up to which they must do,
#: on a small problem and on a large one.
METHODS = {
    "lbfgs": (1000, 1e8, 1e4),
    "cg": (1000, 1e3, 1e3),
    "gradient-descent": (1000, 1e2, 1e2),
    "trust-regions": (200, 1e10, 1e5),
    "least_squares": (300, math.inf, math.inf),
}


class Outcome(NamedTuple):
    """Of one problem of a batch."""

    status: str
    false_success: bool
    false_failure: bool
    #: A success away from the minimiser, where the cost is constant to within its rounding.
    unresolvable: bool
    #: To the nearest minimiser, what the result estimates it to be, and the point's own rounding.
    distance: float
    error: float
    rounding: float

    @property
    def success(self):
        return manopt.Status[self.status].success

    @property
    def underestimated(self):
        return not self.unresolvable and self.distance > 10 * self.error + self.rounding

    @property
    def overestimate(self):
        """The error over the distance, where neither counts as less than the rounding."""
        return (self.error + self.rounding) / (self.distance + self.rounding or math.nan)

    @property
    def misses(self):
        names = "false_success", "false_failure", "underestimated"
        return [name.replace("_", " ") for name in names if getattr(self, name)]


def outcomes(result, *columns):
    errors = getattr(result, "error", None)
    errors = np.full(result.cost.numel(), math.nan) if errors is None else np.ravel(errors)
    rows = zip(np.ravel(result.status), errors, *map(np.ravel, columns), strict=True)
    return [
        Outcome(manopt.Status(code).name, *map(bool, flags), float(d), float(e), float(r))
        for code, e, *flags, d, r in rows
    ]


class Case:
    """A cost of one of the hard kinds, times a factor, plus a constant, perhaps in a batch."""

    def __init__(self, seed, method=None):
        rng = np.random.default_rng(seed)
        self.kind = KINDS[seed % len(KINDS)]
        self.dtype = (torch.float32, torch.float64)[rng.integers(2)]
        self.large = rng.integers(5) == 0
        build = rng.choice(hard_costs.KINDS[self.kind])
        size = int(rng.choice(LARGE if self.large else SMALL))
        self.known = known = build(rng, size, self.dtype)
        self.batch = (3,) if rng.integers(5) == 0 and size < 200 else ()
        starts = torch.stack([known.start() for _ in range(math.prod(self.batch))])
        self.start = starts.reshape(self.batch + starts.shape[1:]).to(self.dtype)
        self.factor = torch.tensor(10 ** (rng.uniform(-6, 6, self.batch) * rng.integers(2)))
        self.constant = (rng.integers(3) == 0) * 10 ** rng.uniform(-2, 2)
        methods = ["lbfgs", "lbfgs", "cg", "gradient-descent", "trust-regions"]
        drawn = str(rng.choice(methods + ["least_squares"] * 2 * bool(known.residual)))
        self.method = method or drawn
        self.title = f"{build.__name__} on {known.manifold}, condition {known.condition:.0e}"
        self.eps = torch.finfo(known.precision or self.dtype).eps
        most = math.inf if self.method == "least_squares" else 0.1 / self.eps
        condition = max(known.condition, known.condition_at(self.start))
        self.suited = condition <= min(METHODS[self.method][1 + self.large], most)

    def residual(self, x):
        r = self.known.residual(x)
        if self.constant:
            r = torch.cat([r, torch.full_like(r[..., :1], (2 * self.constant) ** 0.5)], -1)
        return self.factor.sqrt().to(r)[..., None] * r

    def cost(self, x):
        known = self.known
        value = known.cost(x) if known.cost else known.residual(x).square().sum(-1) / 2
        return self.factor.to(value) * (value + self.constant)

    def solve(self, **options):
        options = {"max_iterations": METHODS[self.method][0], **options}
        if self.method == "least_squares":
            return manopt.least_squares(self.residual, self.known.manifold, self.start, **options)
        return manopt.minimize(
            self.cost, self.known.manifold, self.start, method=self.method, **options
        )

    def judge(self, result):
        """A success must be within twice eps^(1/3) of the variables' scale.

        A failure is false if rounding allows thirty times better and the method suits the
        condition number, or if it gives up within a hundred roundings of the minimiser.
        """
        known, eps, success = self.known, self.eps, np.ravel(result.success)
        points = result.x.double().reshape(-1, *result.x.shape[len(self.batch) :])
        distance, share = np.array([known.distance(x) for x in points]).T
        due = (self.suited | (share < 100 * eps)) & (30 * known.floor * eps < eps ** (1 / 3))
        wrong, level = success & ~(share <= 2 * eps ** (1 / 3)), known.depth < eps
        return outcomes(
            *(result, wrong & (not level), ~success & due, wrong & level, distance),
            np.full(len(points), 2 * eps * known.size),
        )


class Composite(composite_costs.Case):
    """Judged by each part's excess over its least cost."""

    kind, large = "composite", False

    def __init__(self, seed, method=None):
        super().__init__(seed)
        self.suited = self.easy
        self.method = method or list(METHODS)[seed // len(KINDS) % 4]
        parts = " × ".join(str(part.manifold) for part in self.parts)
        self.title = f"{parts}, condition {self.condition:.0e}"

    def solve(self, **options):
        options = {"max_iterations": None if self.easy else 300, **options}
        return super().solve(self.method, **options)

    def judge(self, result):
        squares, size = 0, 0
        for part, x in zip(self.parts, result.x, strict=True):
            x, best = x.double(), part.optimum
            if isinstance(part.manifold, manopt.Sphere):
                best = best * (x @ best).sign()[..., None]
            curved = not isinstance(part.manifold, (manopt.Euclidean, manopt.SpecialEuclidean))
            x = part.manifold.project(x)
            squares = squares + part.manifold.dist(x, best.expand_as(x)) ** 2
            size += 2 * best.numel() ** 0.5 if curved else float(best.norm())
        return outcomes(
            *(result, result.success & ~(self.excess(result, self.method) <= 1)),
            *(~result.success & bool(self.easy), np.zeros(self.batch), squares.sqrt()),
            np.full(self.batch, 2 * torch.finfo(self.dtype).eps * size),
        )


def case_of(seed, method=None):
    """None if that method does not apply to the seed's problem."""
    composite = KINDS[seed % len(KINDS)] == "composite"
    case = (Composite if composite else Case)(seed, method)
    return None if method == "least_squares" and (composite or not case.known.residual) else case


def describe(seed, case, ends):
    worst = max(ends, key=lambda end: len(end.misses))
    return (
        f"{seed}: {', '.join(worst.misses) or 'right'}; {case.title}, {case.dtype}, {case.method}, "
        f"batch {case.batch}: {worst.status}, distance {worst.distance:.1e}, "
        f"error {worst.error:.1e}"
    )


def row(name, ends):
    """The share within ten errors is of all solves; the ratio is of the successes."""
    rated = [end for end in ends if not (math.isnan(end.distance + end.error) or end.unresolvable)]
    covered = f"{1 - np.mean([end.underestimated for end in rated]):.1%}" if rated else ""
    ratios = [end.overestimate for end in rated if end.success]
    ratio = f"{np.nanmedian(ratios):.2g}" if ratios else ""
    names = "success", "false_success", "unresolvable", "false_failure"
    counts = " | ".join(str(sum(getattr(end, name) for end in ends)) for name in names)
    return f"| {name} | {len(ends)} | {counts} | {covered} | {ratio} |"


def report(seeds, method):
    groups = collections.defaultdict(list)
    for seed in seeds:
        if case := case_of(seed, method):
            try:
                ends = case.judge(case.solve())
            except Exception as error:
                print(f"{seed}: raises {error!r:.200}; {case.title}, {case.method}", flush=True)
                continue
            groups[f"{case.kind}, {str(case.dtype).removeprefix('torch.')}"] += ends
            if any(end.misses for end in ends):
                print(describe(seed, case, ends), flush=True)
    print(
        "\n| Kind | Solves | Successes | False successes | Unresolvable | False failures "
        "| Distance ≤ 10 errors | Median error / distance |\n| --- |" + " ---: |" * 7
    )
    for name in sorted(groups):
        print(row(name, groups[name]))
    print(row("all", [end for ends in groups.values() for end in ends]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?")
    parser.add_argument("--kind", choices=KINDS)
    parser.add_argument("--method", choices=METHODS)
    args = parser.parse_args()
    if args.end is not None:
        seeds = range(args.first, args.end)
        report([s for s in seeds if args.kind in (None, KINDS[s % len(KINDS)])], args.method)
    elif case := case_of(args.first, args.method):
        result = case.solve()
        print(result, describe(args.first, case, case.judge(result)), sep="\n")


if __name__ == "__main__":
    main()
