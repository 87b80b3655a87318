"""Problems of Hock and Schittkowski, *Test examples for nonlinear programming codes* (1981).

Each is written from its formulas, with its number, its start and its least cost.
"""

import math
from typing import NamedTuple

import torch
from torch import exp, log, sin

R2, R3 = math.sqrt(2), math.sqrt(3)
ENERGIES = -6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179


class Problem(NamedTuple):
    start: tuple
    least: float
    cost: object
    equality: object = None
    inequality: object = None

    def functions(self):
        """As functions of one vector, or of a batch of them."""

        def joined(function):
            return function and (lambda x: torch.stack(function(*x.unbind(-1)), -1))

        return lambda x: self.cost(*x.unbind(-1)), joined(self.equality), joined(self.inequality)


def box(values, low, high):
    pairs = zip(values, low, high, strict=True)
    return [side for x, a, b in pairs for side in (a - x, x - b)]


def rosenbrock(a, b):
    return 100 * (b - a**2) ** 2 + (1 - a) ** 2


def reactor(a, b, c, d, e, f, g, h):
    return 0.4 * (a / g) ** 0.67 + 0.4 * (b / h) ** 0.67 + 10 - a - b


PROBLEMS = {
    1: Problem((-2, 1), 0, rosenbrock, None, lambda a, b: [-1.5 - b]),
    6: Problem((-1.2, 1), 0, lambda a, b: (1 - a) ** 2, lambda a, b: [10 * (b - a**2)]),
    7: Problem(
        (2, 2), -R3, lambda a, b: (1 + a**2).log() - b, lambda a, b: [(1 + a**2) ** 2 + b**2 - 4]
    ),
    10: Problem(
        (-10, 10), -1, lambda a, b: a - b, None, lambda a, b: [3 * a**2 - 2 * a * b + b**2 - 1]
    ),
    14: Problem(
        *((2, 2), 9 - 2.875 * math.sqrt(7), lambda a, b: (a - 2) ** 2 + (b - 1) ** 2),
        lambda a, b: [a - 2 * b + 1],
        lambda a, b: [a**2 / 4 + b**2 - 1],
    ),
    15: Problem((-2, 1), 306.5, rosenbrock, None, lambda a, b: [1 - a * b, -a - b**2, a - 0.5]),
    18: Problem(
        *((2, 2), 5, lambda a, b: 0.01 * a**2 + b**2, None),
        lambda a, b: [25 - a * b, 25 - a**2 - b**2, *box((a, b), (2, 0), (50, 50))],
    ),
    19: Problem(
        *((20.1, 5.84), -6961.81388, lambda a, b: (a - 10) ** 3 + (b - 20) ** 3, None),
        lambda a, b: [
            100 - (a - 5) ** 2 - (b - 5) ** 2,
            (b - 5) ** 2 + (a - 6) ** 2 - 82.81,
            *box((a, b), (13, 0), (100, 100)),
        ],
    ),
    21: Problem(
        *((-1, -1), -99.96, lambda a, b: 0.01 * a**2 + b**2 - 100, None),
        lambda a, b: [10 - 10 * a + b, *box((a, b), (2, -50), (50, 50))],
    ),
    24: Problem(
        *((1, 0.5), -1, lambda a, b: ((a - 3) ** 2 - 9) * b**3 / (27 * R3), None),
        lambda a, b: [b - a / R3, -a - R3 * b, a + R3 * b - 6, -a, -b],
    ),
    26: Problem(
        *((-2.6, 2, 2), 0, lambda a, b, c: (a - b) ** 2 + (b - c) ** 4),
        lambda a, b, c: [(1 + b**2) * a + c**4 - 3],
    ),
    27: Problem(
        *((2, 2, 2), 0.04, lambda a, b, c: 0.01 * (a - 1) ** 2 + (b - a**2) ** 2),
        lambda a, b, c: [a + c**2 + 1],
    ),
    29: Problem(
        *((1, 1, 1), -16 * R2, lambda a, b, c: -a * b * c, None),
        lambda a, b, c: [a**2 + 2 * b**2 + 4 * c**2 - 48],
    ),
    34: Problem(
        *((0, 1.05, 2.9), -math.log(math.log(10)), lambda a, b, c: -a, None),
        lambda a, b, c: [exp(a) - b, exp(b) - c, *box((a, b, c), [0] * 3, (100, 100, 10))],
    ),
    35: Problem(
        *((0.5, 0.5, 0.5), 1 / 9),
        lambda a, b, c: 9 - 8 * a - 6 * b - 4 * c + 2 * (a**2 + b**2 + a * b + a * c) + c**2,
        None,
        lambda a, b, c: [a + b + 2 * c - 3, -a, -b, -c],
    ),
    37: Problem(
        *((10, 10, 10), -3456, lambda a, b, c: -a * b * c, None),
        lambda a, b, c: [*box([a + 2 * b + 2 * c], [0], [72]), *box((a, b, c), [0] * 3, [42] * 3)],
    ),
    39: Problem(
        *((2, 2, 2, 2), -1, lambda a, b, c, d: -a),
        lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2],
    ),
    40: Problem(
        *((0.8, 0.8, 0.8, 0.8), -0.25, lambda a, b, c, d: -a * b * c * d),
        lambda a, b, c, d: [a**3 + b**2 - 1, a**2 * d - c, d**2 - b],
    ),
    43: Problem(
        *((0, 0, 0, 0), -44),
        lambda a, b, c, d: a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d,
        None,
        lambda a, b, c, d: [
            a**2 + b**2 + c**2 + d**2 + a - b + c - d - 8,
            a**2 + 2 * b**2 + c**2 + 2 * d**2 - a - d - 10,
            2 * a**2 + b**2 + c**2 + 2 * a - b - d - 5,
        ],
    ),
    61: Problem(
        *((0, 0, 0), -143.6461422),
        lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
        lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
    ),
    62: Problem(
        *((0.7, 0.2, 0.1), -26272.51448),
        lambda a, b, c: (
            -32.174
            * (
                255 * log((a + b + c + 0.03) / (0.09 * a + b + c + 0.03))
                + 280 * log((b + c + 0.03) / (0.07 * b + c + 0.03))
                + 290 * log((c + 0.03) / (0.13 * c + 0.03))
            )
        ),
        lambda a, b, c: [a + b + c - 1],
        lambda *x: box(x, [0] * 3, [1] * 3),
    ),
    64: Problem(
        *((1, 1, 1), 6299.842428),
        lambda a, b, c: 5 * a + 5e4 / a + 20 * b + 7.2e4 / b + 10 * c + 1.44e5 / c,
        None,
        lambda a, b, c: [4 / a + 32 / b + 120 / c - 1, 1e-5 - a, 1e-5 - b, 1e-5 - c],
    ),
    65: Problem(
        *((-5, 5, 0), 0.9535288567),
        lambda a, b, c: (a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2,
        None,
        lambda a, b, c: [a**2 + b**2 + c**2 - 48, *box((a, b, c), (-4.5, -4.5, -5), (4.5, 4.5, 5))],
    ),
    71: Problem(
        *((1, 5, 5, 1), 17.0140173, lambda a, b, c, d: a * d * (a + b + c) + c),
        lambda a, b, c, d: [a**2 + b**2 + c**2 + d**2 - 40],
        lambda a, b, c, d: [25 - a * b * c * d, *box((a, b, c, d), [1] * 4, [5] * 4)],
    ),
    72: Problem(
        *((1, 1, 1, 1), 727.6793578, lambda *x: 1 + sum(x), None),
        lambda a, b, c, d: [
            4 / a + 2.25 / b + 1 / c + 0.25 / d - 0.0401,
            0.16 / a + 0.36 / b + 0.64 / c + 0.64 / d - 0.010085,
            *box((a, b, c, d), [0.001] * 4, (4e5, 3e5, 2e5, 1e5)),
        ],
    ),
    74: Problem(
        *((0, 0, 0, 0), 5126.49811),
        lambda a, b, c, d: 3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3,
        lambda a, b, c, d: [
            1000 * (sin(-c - 0.25) + sin(-d - 0.25)) + 894.8 - a,
            1000 * (sin(c - 0.25) + sin(c - d - 0.25)) + 894.8 - b,
            1000 * (sin(d - 0.25) + sin(d - c - 0.25)) + 1294.8,
        ],
        lambda a, b, c, d: box((a, b, c, d, c - d), [0, 0] + [-0.55] * 3, [1200] * 2 + [0.55] * 3),
    ),
    78: Problem(
        *((-2, 1.5, 2, -1, -1), -2.91970041, lambda a, b, c, d, e: a * b * c * d * e),
        lambda a, b, c, d, e: [
            a**2 + b**2 + c**2 + d**2 + e**2 - 10,
            b * c - 5 * d * e,
            a**3 + b**3 + 1,
        ],
    ),
    93: Problem(
        *((5.54, 4.4, 12.02, 11.82, 0.702, 0.852), 135.075963),
        lambda a, b, c, d, e, f: (
            (0.0204 + 0.0607 * e**2) * a * d * (a + b + c)
            + (0.0187 + 0.0437 * f**2) * b * c * (a + 1.57 * b + d)
        ),
        None,
        lambda a, b, c, d, e, f: [
            2.07 - 0.001 * a * b * c * d * e * f,
            0.00062 * a * d * e**2 * (a + b + c) + 0.00058 * b * c * f**2 * (a + 1.57 * b + d) - 1,
            *(-a, -b, -c, -d, -e, -f),
        ],
    ),
    100: Problem(
        *((1, 2, 0, 4, 0, 1, 1), 680.6300573),
        lambda a, b, c, d, e, f, g: (
            ((a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6)
            + (7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g)
        ),
        None,
        lambda a, b, c, d, e, f, g: [
            2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e - 127,
            7 * a + 3 * b + 10 * c**2 + d - e - 282,
            23 * a + b**2 + 6 * f**2 - 8 * g - 196,
            4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g,
        ],
    ),
    104: Problem(
        *((6, 3, 0.4, 0.2, 6, 6, 1, 0.5), 3.95116344, reactor, None),
        lambda a, b, c, d, e, f, g, h: [
            0.0588 * e * g + 0.1 * a - 1,
            0.0588 * f * h + 0.1 * a + 0.1 * b - 1,
            4 * c / e + 2 / (c**0.71 * e) + 0.0588 * g / c**1.3 - 1,
            4 * d / f + 2 / (d**0.71 * f) + 0.0588 * h / d**1.3 - 1,
            *box([reactor(a, b, c, d, e, f, g, h)], [1], [4.2]),
            *box((a, b, c, d, e, f, g, h), [0.1] * 8, [10] * 8),
        ],
    ),
    106: Problem(
        *((5000, 5000, 5000, 200, 350, 150, 225, 425), 7049.24802, lambda *x: sum(x[:3]), None),
        lambda a, b, c, d, e, f, g, h: [
            0.0025 * (d + f) - 1,
            0.0025 * (e + g - d) - 1,
            0.01 * (h - e) - 1,
            833.33252 * d + 100 * a - 83333.333 - a * f,
            1250 * e + b * d - 1250 * d - b * g,
            1250000 + c * e - 2500 * e - c * h,
            *box((a, b, c), (100, 1000, 1000), [10000] * 3),
            *box((d, e, f, g, h), [10] * 5, [1000] * 5),
        ],
    ),
    110: Problem(
        *((9,) * 10, -45.77846971),
        lambda *x: sum(log(a - 2) ** 2 + log(10 - a) ** 2 for a in x) - math.prod(x) ** 0.2,
        None,
        lambda *x: box(x, [2.001] * 10, [9.999] * 10),
    ),
    112: Problem(
        *((0.1,) * 10, -47.76109086),
        lambda *x: sum(a * (e + log(a / sum(x))) for a, e in zip(x, ENERGIES, strict=True)),
        lambda a, b, c, d, e, f, g, h, i, j: [
            a + 2 * b + 2 * c + f + j - 2,
            d + 2 * e + f + g - 1,
            c + g + h + 2 * i + j - 1,
        ],
        lambda *x: [1e-6 - a for a in x],
    ),
}
