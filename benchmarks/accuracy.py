"""The distance on hard inputs: its error against mpmath, beside the peer libraries."""

import math
import statistics
import warnings
from functools import partial

import geoopt
import pymanopt.manifolds
import torch

import manopt

from . import exact

F32, F64 = torch.float32, torch.float64
PAIRS = 25


def _spaces(dtype):
    """Ours, geoopt's and pymanopt's version of each manifold, with one metric; None if missing."""
    theirs, one = pymanopt.manifolds, partial(torch.ones, (), dtype=dtype)
    return {
        "Sphere(10)": (manopt.Sphere(10), geoopt.Sphere(), theirs.Sphere(10)),
        "Grassmann(10, 3)": (manopt.Grassmann(10, 3), None, theirs.Grassmann(10, 3)),
        "SO(3)": (manopt.SpecialOrthogonal(3), None, theirs.SpecialOrthogonalGroup(3)),
        "SPD(5)": (
            manopt.SPD(5),
            geoopt.SymmetricPositiveDefinite(),
            theirs.SymmetricPositiveDefinite(5),
        ),
        "PoincareBall(5)": (
            manopt.PoincareBall(5),
            geoopt.PoincareBall(one()),
            theirs.PoincareBall(5),
        ),
        "Lorentz(5)": (manopt.Lorentz(5), geoopt.Lorentz(one()), None),
    }


def _apart(length):
    return f"{_short(length)} apart", partial(exact.neighbours, length=length)


def _conditioned(condition):
    def draw(manifold):
        return [exact.conditioned(manifold.n, condition) for _ in range(2)]

    return f"condition number {_short(condition)}", draw


def _far(radius):
    return f"radius {radius}", lambda manifold: [exact.far_out(manifold, radius) for _ in range(2)]


def _random(manifold):
    return manifold.random_point(2, dtype=F64)


def _twice(manifold):
    return [manifold.random_point(dtype=F64)] * 2


def _short(number):
    mantissa, exponent = f"{number:.0e}".split("e")
    return f"{mantissa}e{int(exponent)}" if number else "0"


CASES = [
    ("Sphere(10)", F64, "random points", _random),
    ("Sphere(10)", F32, *_apart(1e-4)),
    ("Sphere(10)", F64, *_apart(1e-8)),
    ("Sphere(10)", F64, "`dist(x, x)`, absolute error", _twice),
    ("Grassmann(10, 3)", F64, *_apart(1e-8)),
    ("SO(3)", F64, *_apart(1e-8)),
    ("SPD(5)", F32, *_apart(1e-4)),
    ("SPD(5)", F64, *_apart(1e-8)),
    ("SPD(5)", F32, *_conditioned(1e6)),
    ("SPD(5)", F64, *_conditioned(1e12)),
    ("PoincareBall(5)", F64, *_apart(1e-8)),
    ("PoincareBall(5)", F32, *_far(10)),
    ("PoincareBall(5)", F64, *_far(20)),
    ("Lorentz(5)", F32, *_apart(1e-4)),
    ("Lorentz(5)", F64, *_apart(1e-8)),
    ("Lorentz(5)", F64, *_far(20)),
]


def _error(dist, x, y, expected):
    try:
        with warnings.catch_warnings(action="ignore"):
            return abs(float(dist(x, y)) - expected) / (expected or 1)
    except (ValueError, RuntimeError):  # The LinAlgError of NumPy, and that of torch.
        return math.nan


def _cell(manifold, samples):
    if manifold is None:
        return "—"
    errors = [_error(manifold.dist, *sample) for sample in samples]
    finite = [error for error in errors if math.isfinite(error)]
    if not finite:
        return "all fail"
    failed = 1 - len(finite) / len(errors)
    return _short(statistics.median(finite)) + (f" ({failed:.0%} fail)" if failed else "")


def run():
    """The median relative error over the pairs that give a number, and the share that do not.

    Every library gets the same rounded points. pymanopt works in float64 alone.
    """
    yield "| Distance on | dtype | manopt | geoopt | pymanopt |"
    yield "| --- | --- | --- | --- | --- |"
    for name, dtype, case, draw in CASES:
        torch.manual_seed(0)
        ours, in_torch, in_numpy = _spaces(dtype)[name]
        pairs = [exact.rounded(dtype, *draw(ours)) for _ in range(PAIRS)]
        samples = [(x, y, 0 if x.equal(y) else exact.distance(ours, x, y)) for x, y in pairs]
        cells = [
            _cell(ours, samples),
            _cell(in_torch, samples),
            _cell(
                in_numpy if dtype == F64 else None,
                [(x.numpy(), y.numpy(), expected) for x, y, expected in samples],
            ),
        ]
        yield f"| {name}, {case} | {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |"
