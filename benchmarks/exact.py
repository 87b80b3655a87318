"""Textbook formulas in 80 digits, which the tests and the table of accuracy compare against.

Each takes the rounded tensors as exact. One that rounding has moved off its manifold stands for the
nearest point, and a point of the hyperboloid for the one with the same space part.
"""

import mpmath
import torch
from mpmath import mp

import manopt

precisely = mpmath.workdps(80)


def matrix(a):
    """A tensor as an mpmath matrix; a vector becomes a column."""
    return mp.matrix(a.reshape(len(a), -1).tolist()) if isinstance(a, torch.Tensor) else a


def tensor(a, like):
    """An mpmath matrix in double precision, with the shape and field of `like`."""
    values = torch.tensor([complex(entry) for entry in a], dtype=torch.complex128)
    return (values if like.is_complex() else values.real).reshape(like.shape)


def distance(manifold, x, y):
    """The geodesic distance; on a tall Stiefel manifold, only for neighbouring points."""
    with mpmath.workdps(80):
        return float(_distance(manifold, matrix(x), matrix(y)))


def _distance(manifold, x, y):
    match manifold:
        case manopt.SPD():
            return mp.sqrt(spd_square(manifold.metric, x, y))
        case manopt.PoincareBall() | manopt.Lorentz():
            x, y = _lifted(manifold, x), _lifted(manifold, y)
            return mp.acosh(max(-manifold.c * _minkowski(x, y), 1)) / mp.sqrt(manifold.c)
        case manopt.Positive():
            return mp.norm(y.apply(mp.log) - x.apply(mp.log))
        case manopt.Symmetric() | manopt.SkewSymmetric():
            return mp.norm(y - x)
        case manopt.Simplex():
            return 2 * _angle(x.apply(mp.sqrt), y.apply(mp.sqrt))
        case manopt.Sphere():
            onto = _projector(manifold)
            return manifold.radius * _angle(onto * x, onto * y)
        case manopt.Spectrahedron():
            return _acos(sum(_singular(x.H * y)) / (mp.norm(x) * mp.norm(y)))
        case manopt.PSDFixedRank():
            return mp.sqrt(abs(_bures_square(x, y)))
        case manopt.SpecialEuclidean(n=n):
            turn = _turn(_polar(x[:n, :n]), _polar(y[:n, :n]))
            return mp.hypot(turn, mp.norm(y[:n, n] - x[:n, n]))
        case manopt.Grassmann():
            x, y = _frame(manifold, x), _frame(manifold, y)
            return mp.norm([_acos(cosine) for cosine in _singular(x.H * y)])
        case manopt.Stiefel() | manopt.SpecialOrthogonal():
            x, y = _frame(manifold, x), _frame(manifold, y)
            discount = 0.5 if getattr(manifold, "metric", None) == "canonical" else 0
            if x.rows == x.cols:
                return mp.sqrt(1 - discount) * _turn(x, y)
            # The chord under the metric at its midpoint, whose relative error is its square.
            turning = (x + y).H * (y - x) / 2
            return mp.sqrt(mp.norm(y - x) ** 2 - discount * mp.norm(turning) ** 2)
    raise NotImplementedError(f"no exact distance on {manifold!r}")


def _acos(cosine):
    return mp.acos(max(-1, min(mp.re(cosine), 1)))


def _angle(x, y):
    return _acos((x.H * y)[0] / (mp.norm(x) * mp.norm(y)))


def _turn(x, y):
    overlap = x.H * y
    return mp.norm([_acos(c) for c in mp.eigh((overlap + overlap.H) / 2, eigvals_only=True)])


def _singular(a):
    return mp.svd(a, compute_uv=False)


def _function(f, a):
    values, vectors = mp.eigh((a + a.H) / 2)
    return vectors * mp.diag([f(value) for value in values]) * vectors.H


def _polar(a):
    return a * _function(lambda value: 1 / mp.sqrt(value), a.H * a)


def _option(manifold, given):
    dtype = torch.complex128 if manifold.field == "complex" else torch.float64
    return matrix(given._like(torch.zeros((), dtype=dtype)))


def _projector(sphere):
    if sphere.subspace is None:
        return mp.eye(sphere.n)
    basis = _polar(_option(sphere, sphere.subspace))
    return mp.eye(sphere.n) - basis * basis.H if sphere.complement else basis * basis.H


def _frame(manifold, x):
    if getattr(manifold, "B", None) is not None:
        x = _function(mp.sqrt, _option(manifold, manifold.B)) * x
    return _polar(x)


@precisely
def canonical_exp(x, v):
    """The geodesic of Edelman, Arias and Smith (1998), Corollary 2.2."""
    x, v = _polar(matrix(x)), matrix(v)
    p, across = x.cols, v - x * (x.H * v)
    q = _polar(across)
    r, generator = q.H * across, mp.zeros(2 * p)
    generator[:p, :p], generator[p:, :p], generator[:p, p:] = (x.H * v - v.H * x) / 2, r, -r.H
    turned = mp.expm(generator)
    return x * turned[:p, :p] + q * turned[p:, :p]


# Positive definite matrices. These take and give mpmath numbers, at the caller's precision.


def spd_square(metric, x, y):
    """The squared distance."""
    if metric == "affine-invariant":
        return mp.norm(_function(mp.log, _whitened(x, y))) ** 2
    if metric == "bures-wasserstein":
        return abs(_bures_square(_function(mp.sqrt, x), _function(mp.sqrt, y)))
    chart = _CHARTS[metric][0]
    return mp.norm(chart(y) - chart(x)) ** 2


def spd_log(metric, x, y):
    root = _function(mp.sqrt, x)
    if metric == "affine-invariant":
        return root * _function(mp.log, _whitened(x, y)) * root
    if metric == "bures-wasserstein":
        half = root * _function(mp.sqrt, root * y * root) * root**-1
        return half + half.H - 2 * x
    chart, inverse = _CHARTS[metric]
    return _differential(inverse, chart(x), chart(y) - chart(x))


def spd_exp(metric, x, v):
    if metric == "affine-invariant":
        root = _function(mp.sqrt, x)
        return root * _function(mp.exp, _whitened(x, v)) * root
    if metric == "bures-wasserstein":
        # The Z with Zx + xZ = v is the derivative of the square root at x².
        z = _differential(lambda a: _function(mp.sqrt, a), x * x, v)
        return x + v + z * x * z
    chart, inverse = _CHARTS[metric]
    return inverse(chart(x) + _differential(chart, x, v))


def _whitened(x, a):
    inverse_root = _function(lambda value: 1 / mp.sqrt(value), x)
    return inverse_root * a * inverse_root


def _bures_square(a, b):
    return mp.norm(a) ** 2 + mp.norm(b) ** 2 - 2 * sum(_singular(a.H * b))


def _on_diagonal(f, a):
    return a + mp.diag([f(a[i, i]) - a[i, i] for i in range(a.rows)])


def _log_cholesky(x):
    return _on_diagonal(mp.log, mp.cholesky((x + x.H) / 2, tol=0))


def _from_log_cholesky(a):
    factor = _on_diagonal(mp.exp, a)
    return factor * factor.H


_CHARTS = {
    "log-euclidean": (lambda x: _function(mp.log, x), lambda a: _function(mp.exp, a)),
    "log-cholesky": (_log_cholesky, _from_log_cholesky),
}


def _differential(f, a, direction):
    h = mp.mpf("1e-25")
    return (f(a + h * direction) - f(a - h * direction)) / (2 * h)


@precisely
def derivatives(curve):
    """The value and the first two derivatives at 0 of a function of one real number."""
    h = mp.mpf("1e-12")
    before, value, after = curve(-h), curve(0), curve(h)
    return value, (after - before) / (2 * h), (after - 2 * value + before) / h**2


# Hyperbolic space, with both models worked on the hyperboloid.


def _minkowski(x, y):
    return (x.T * y)[0] - 2 * x[0] * y[0]


def _lifted(manifold, x):
    c = mp.mpf(manifold.c)
    ball = isinstance(manifold, manopt.PoincareBall)
    space = 2 * x / (1 - c * mp.norm(x) ** 2) if ball else x[1:, 0]
    return mp.matrix([mp.sqrt(1 / c + mp.norm(space) ** 2), *space])


def _lowered(manifold, x):
    ball = isinstance(manifold, manopt.PoincareBall)
    return x[1:, 0] / (1 + mp.sqrt(manifold.c) * x[0]) if ball else x


@precisely
def hyperbolic_log(manifold, x, y):
    x, y = _lifted(manifold, matrix(x)), _lifted(manifold, matrix(y))
    cosh = -manifold.c * _minkowski(x, y)
    v = mp.acosh(cosh) / mp.sqrt(cosh**2 - 1) * (y - cosh * x)
    return _differential(lambda a: _lowered(manifold, a), x, v)


@precisely
def hyperbolic_exp(manifold, x, v):
    v = _differential(lambda a: _lifted(manifold, a), matrix(x), matrix(v))
    angle = mp.sqrt(manifold.c * _minkowski(v, v))
    y = mp.cosh(angle) * _lifted(manifold, matrix(x)) + mp.sinh(angle) / angle * v
    return _lowered(manifold, y)


# Hard inputs, in double precision.


def neighbours(manifold, length):
    """A random point, and one at this distance from it."""
    x = manifold.random_point(dtype=torch.float64)
    return x, manifold.exp(x, length * manifold.random_tangent(x))


def with_spectrum(values, field="real"):
    """A Hermitian matrix with these eigenvalues and random eigenvectors."""
    values = torch.as_tensor(values, dtype=torch.float64)
    q = manopt.Stiefel(len(values), len(values), field=field).random_point(dtype=torch.float64)
    a = (q * values) @ q.mH
    return (a + a.mH) / 2


def conditioned(n, condition, field="real"):
    return with_spectrum(condition ** torch.linspace(-0.5, 0.5, n, dtype=torch.float64), field)


def far_out(manifold, radius):
    """A point of hyperbolic space at radius/√c from the origin, in a random direction."""
    origin = manifold.origin(dtype=torch.float64)
    return manifold.exp(origin, radius / manifold.c**0.5 * manifold.random_tangent(origin))


def rounded(dtype, *tensors):
    return [a.to(dtype.to_complex() if a.is_complex() else dtype) for a in tensors]
