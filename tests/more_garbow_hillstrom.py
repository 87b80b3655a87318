"""Problems of Moré, Garbow and Hillstrom, *Testing unconstrained optimization software* (1981).

Each is written from its formulas, with its number, its start and its least sum of squares.
Osborne's two, 17 and 19, are fits to long tables of measurements, and are left out.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad


class Problem(NamedTuple):
    residual: object
    start: torch.Tensor
    #: The least sum of squares, and those of the other local minima that the paper lists.
    minima: tuple


PROBLEMS = {}


def vector(*entries):
    return torch.tensor(entries, dtype=torch.float64)


def count(n):
    return torch.arange(1, n + 1, dtype=torch.float64)


def problem(number, start, *minima):
    def register(residual):
        x0 = torch.as_tensor(start, dtype=torch.float64)
        PROBLEMS[f"{number} {residual.__name__}"] = Problem(residual, x0, minima)
        return residual

    return register


@problem(21, (-1.2, 1) * 5, 0)
@problem(1, (-1.2, 1), 0)
def rosenbrock(x):
    return torch.cat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@problem(2, (0.5, -2), 0, 48.9842)
def freudenstein_roth(x):
    a, b = x
    return torch.stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@problem(3, (0, 1), 0)
def powell_badly_scaled(x):
    return torch.stack([1e4 * x.prod() - 1, (-x).exp().sum() - 1.0001])


@problem(4, (1, 1), 0)
def brown_badly_scaled(x):
    return torch.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem(5, (1, 1), 0)
def beale(x):
    return vector(1.5, 2.25, 2.625) - x[0] * (1 - x[1] ** count(3))


@problem(6, (0.3, 0.4), 124.362)
def jennrich_sampson(x):
    i = count(10)
    return 2 + 2 * i - (i[:, None] * x).exp().sum(1)


@problem(7, (-1, 0, 0), 0)
def helical_valley(x):
    turns = (x[1] / x[0]).atan() / (2 * math.pi) + 0.5 * (x[0] < 0)
    return torch.stack([10 * (x[2] - 10 * turns), 10 * (x[:2].norm() - 1), x[2]])


@problem(8, (1, 1, 1), 8.21487e-3, 17.4286)
def bard(x):
    y = vector(14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439) / 100
    u = count(15)
    return y - x[0] - u / ((16 - u) * x[1] + u.minimum(16 - u) * x[2])


@problem(9, (0.4, 1, 0), 1.12793e-8)
def gaussian(x):
    y = vector(9, 44, 175, 540, 1295, 2420, 3521, 3989, 3521, 2420, 1295, 540, 175, 44, 9) / 1e4
    return x[0] * (-x[1] * ((8 - count(15)) / 2 - x[2]) ** 2 / 2).exp() - y


@problem(10, (0.02, 4000, 250), 87.9458)
def meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y = vector(*y, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872).to(x)
    return x[0] * (x[1] / (45 + 5 * count(16).to(x) + x[2])).exp() - y


@problem(11, (5, 2.5, 0.15), 0)
def gulf(x):
    t = count(99) / 100
    y = 25 + (-50 * t.log()) ** (2 / 3)
    return (-((y - x[1]).abs() ** x[2]) / x[0]).exp() - t


@problem(12, (0, 10, 20), 0)
def box(x):
    t = count(10) / 10
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


@problem(22, (3, -1, 0, 1) * 3, 0)
@problem(13, (3, -1, 0, 1), 0)
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return torch.cat([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem(14, (-3, -1, -3, -1), 0)
def wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return torch.stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem(15, (0.25, 0.39, 0.415, 0.39), 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x):
    y = vector(1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246) / 1e4
    u = vector(4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625)
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem(16, (25, 5, -5, -1), 85822.2)
def brown_dennis(x):
    t = count(20) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


@problem(18, (1, 2, 1, 1, 1, 1), 0, 5.65565e-3)
def biggs(x):
    t = count(13) / 10
    y = (-t).exp() - 5 * (-10 * t).exp() + 3 * (-4 * t).exp()
    return x[2] * (-t * x[0]).exp() - x[3] * (-t * x[1]).exp() + x[5] * (-t * x[4]).exp() - y


@problem(20, (0,) * 9, 1.39976e-6)
def watson(x):
    powers = (count(29) / 29)[:, None] ** (count(9) - 1)
    r = powers[:, :-1] @ (count(8) * x[1:]) - (powers @ x) ** 2 - 1
    return torch.cat([r, x[:1], x[1:2] - x[:1] ** 2 - 1])


@problem(23, count(10), 7.08765e-5)
def penalty_one(x):
    return torch.cat([1e-5**0.5 * (x - 1), (x @ x - 0.25)[None]])


@problem(24, (0.5,) * 10, 2.93660e-4)
def penalty_two(x):
    e, y = (x / 10).exp(), (count(10) / 10).exp()
    small = torch.cat([e[1:] + e[:-1] - y[1:] - y[:-1], e[1:] - math.exp(-0.1)])
    return torch.cat([x[:1] - 0.2, 1e-5**0.5 * small, (count(10).flip(0) @ x**2 - 1)[None]])


@problem(25, 1 - count(10) / 10, 0)
def variably_dimensioned(x):
    total = count(10) @ (x - 1)
    return torch.cat([x - 1, total[None], total[None] ** 2])


# The paper lists only the zero; most methods find the other minimum from this start.
@problem(26, (0.1,) * 10, 0, 2.79506e-5)
def trigonometric(x):
    return 10 - x.cos().sum() + count(10) * (1 - x.cos()) - x.sin()


@problem(27, (0.5,) * 10, 0, 1)
def brown_almost_linear(x):
    return torch.cat([x[:-1] + x.sum() - 11, x.prod()[None] - 1])


GRID = count(10) / 11


@problem(28, GRID * (GRID - 1), 0)
def boundary_value(x):
    return 2 * x - pad(x[:-1], (1, 0)) - pad(x[1:], (0, 1)) + (x + GRID + 1) ** 3 / (2 * 11**2)


@problem(29, GRID * (GRID - 1), 0)
def integral_equation(x):
    kernel = GRID[:, None].minimum(GRID) * (1 - GRID[:, None].maximum(GRID))
    return x + kernel @ (x + GRID + 1) ** 3 / (2 * 11)


@problem(30, (-1,) * 10, 0)
def broyden_tridiagonal(x):
    return (3 - 2 * x) * x - pad(x[:-1], (1, 0)) - 2 * pad(x[1:], (0, 1)) + 1


@problem(31, (-1,) * 10, 0)
def broyden_banded(x):
    band = torch.ones(10, 10, dtype=x.dtype).triu(-5).tril(1) - torch.eye(10, dtype=x.dtype)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


# The linear problems have m = 20 residuals.
@problem(32, (1,) * 10, 20 - 10)
def linear_full_rank(x):
    return pad(x, (0, 10)) - 2 * x.sum() / 20 - 1


@problem(33, (1,) * 10, 20 * 19 / (2 * 41))
def linear_rank_one(x):
    return count(20) * (count(10) @ x) - 1


@problem(34, (1,) * 10, (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_with_zero_columns(x):
    return pad(count(18), (1, 1)) * (count(10)[1:-1] @ x[1:-1]) - 1


@problem(35, count(8) / 9, 3.51687e-3)
def chebyquad(x):
    values = [torch.ones_like(x), 2 * x - 1]
    for _ in range(7):
        values.append(2 * values[1] * values[-1] - values[-2])
    integrals = vector(*(0 if i % 2 else 1 / (1 - i * i) for i in range(1, 9)))
    return torch.stack(values[1:]).mean(1) - integrals
