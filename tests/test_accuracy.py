"""Inputs on which the textbook formulas lose their digits, against mpmath."""

import math

import mpmath
import pytest
import torch
from support import F64, MANIFOLDS, MASS, METRICS, PLANES, close, doubled, over, rounding

import manopt
from benchmarks import exact
from benchmarks.exact import rounded
from manopt import SPD, Grassmann, Lorentz, PoincareBall, SpecialOrthogonal, Sphere, Stiefel
from manopt.manifolds.product import leaves_of

F32 = torch.float32
SECTIONS = [
    Sphere(3, radius=2.5),
    Sphere(5, subspace=PLANES),
    Sphere(5, radius=0.8, subspace=PLANES + 1j * PLANES.flip(0), complement=True, field="complex"),
]
TALL = [Stiefel(5, 2), Stiefel(5, 2, metric="canonical"), Stiefel(5, 2, B=MASS)]
CONES = [SPD(3, metric=m) for m in METRICS] + [SPD(2, metric=m, field="complex") for m in METRICS]
FACTORS = [manopt.PSDFixedRank(5, 2), manopt.PSDFixedRank(4, 2, field="complex")]
HYPERBOLIC = [PoincareBall(3), PoincareBall(2, c=0.3), Lorentz(3), Lorentz(2, c=0.2)]
MOTIONS = [manopt.SpecialEuclidean(n) for n in (2, 3, 4)]


def pick(dtype, single, double):
    return single if dtype == F32 else double


def assert_distance(manifold, x, y, rel):
    assert manifold.dist(x, y).item() == pytest.approx(exact.distance(manifold, x, y), rel, 0)


def assert_shortest(manifold, x, y, length, atol, form=lambda a: a):
    v = manifold.log(x, y)
    assert manifold.is_tangent(x, v)
    close(form(manifold.exp(x, v)), form(y), atol)
    assert manifold.norm(x, v).item() == pytest.approx(length, abs=atol)
    assert manifold.dist(x, y).item() == pytest.approx(length, abs=atol)


def outer(a):
    return a @ a.mH


@over(
    [
        *SECTIONS,
        *TALL,
        *CONES,
        *FACTORS,
        *HYPERBOLIC,
        *MOTIONS,
        SpecialOrthogonal(2),
        Stiefel(3, 3, metric="canonical"),
        Stiefel(3, 2, metric="canonical", field="complex"),
        Grassmann(5, 2, B=MASS),
        manopt.Spectrahedron(5, 2),
        manopt.Positive(2, 2),
        manopt.Symmetric(3),
        manopt.SkewSymmetric(3),
        manopt.Simplex(4),
    ]
)
def test_tiny_distances_keep_their_digits(manifold, dtype):
    length, rel = pick(dtype, (1e-4, 1e-5), (1e-8, 1e-7))
    for _ in range(3):
        x, y = exact.neighbours(manifold, length)
        if manifold._quotient:  # Another form of the same point.
            y = y @ SpecialOrthogonal(2).random_point(dtype=F64).to(y)
        x, y = rounded(dtype, x, y)
        expected = pytest.approx(exact.distance(manifold, x, y), rel, 0)
        assert manifold.dist(x, y).item() == expected
        assert manifold.norm(x, manifold.log(x, y)).item() == expected


# Where the shortest geodesic is not unique.


@pytest.mark.parametrize("short", [0, 1e-12, 1e-6])
@over(SECTIONS)
def test_log_at_the_antipode_of_a_section(manifold, short, dtype):
    x, y = exact.neighbours(manifold, short)
    x, y = rounded(dtype, x, -y)
    assert_shortest(manifold, x, y, exact.distance(manifold, x, y), rounding(dtype))


@pytest.mark.parametrize("short", [0, 1e-12, 1e-6, 1e-3])
@over(MOTIONS)
def test_log_of_a_motion_with_a_half_turn(manifold, short, dtype):
    x, y = manifold.random_point(2, dtype=F64)
    turn = torch.zeros_like(x)
    turn[0, 1], turn[1, 0] = short - math.pi, math.pi - short
    y[:, :-1] = (x @ y @ turn.matrix_exp() @ y.inverse())[:, :-1]
    x, y = rounded(dtype, x, y)
    assert_shortest(manifold, x, y, exact.distance(manifold, x, y), 10 * rounding(dtype))


@pytest.mark.parametrize("metric", ["euclidean", "canonical"])
@pytest.mark.parametrize(("n", "p"), [(4, 1), (5, 2), (3, 2), (3, 3)])
def test_log_to_a_frame_with_one_column_reversed(n, p, metric, dtype):
    # That column goes half round a great circle; in a square frame a second one must go with it.
    manifold, count = Stiefel(n, p, metric=metric), 1 + (n == p)
    length = math.pi * math.sqrt(count if metric == "euclidean" else 1)
    for x in (torch.eye(n, p, dtype=dtype), manifold.random_point(dtype=dtype)):
        y = torch.cat([-x[:, :count], x[:, count:]], -1)
        assert_shortest(manifold, x, y, length, 10 * rounding(dtype))


@over(TALL)
def test_log_between_orthogonal_frames(manifold, dtype):
    basis = Stiefel(5, 4, B=None if manifold.B is None else MASS).random_point(dtype=dtype)
    length = math.pi / 2 * math.sqrt(2)
    assert_shortest(manifold, basis[:, :2], basis[:, 2:], length, 10 * rounding(dtype))


@pytest.mark.parametrize("columns", [[2, 3], [0, 3]])
@over([Grassmann(5, 2, B=MASS), *FACTORS, manopt.Spectrahedron(5, 2)])
def test_log_between_orthogonal_subspaces(manifold, columns, dtype):
    n, field = manifold.n, getattr(manifold, "field", "real")
    frames = Stiefel(n, 4, field=field, B=MASS if isinstance(manifold, Grassmann) else None)
    drawn = frames.random_point(dtype=F64)
    for basis in (drawn, frames.project(torch.eye(n, 4).to(drawn))):
        x, y = rounded(dtype, *map(manifold.project, (basis[:, :2], basis[:, columns])))
        assert_shortest(manifold, x, y, exact.distance(manifold, x, y), rounding(dtype), outer)


@pytest.mark.parametrize("length", [1e-4, 1, 10])
@pytest.mark.parametrize("field", ["real", "complex"])
def test_canonical_geodesic_is_edelmans(field, length, dtype):
    manifold = Stiefel(5, 2, metric="canonical", field=field)
    x = manifold.random_point(dtype=F64)
    x, v = rounded(dtype, x, length * manifold.random_tangent(x))
    expected = exact.tensor(exact.canonical_exp(x, v), x)
    close(doubled(manifold.exp(x, v)), expected, rounding(dtype) * max(1, length) / 10)


# Positive definite matrices.

SPECTRA = {
    "identity": ([1, 1, 1], [1, 1, 1]),
    "multiples": ([1, 1, 1], [2, 2, 2]),
    "repeated": ([2, 2, 0.5], [1, 3, 3]),
    "gap 1e-4": ([2, 2 + 1e-4, 2 - 1e-4], [1, 1 + 1e-4, 3]),
    "gap 1e-10": ([2, 2 + 1e-10, 2 - 1e-10], [1, 1 + 1e-10, 3]),
}


@pytest.mark.parametrize("spectra", SPECTRA.values(), ids=SPECTRA)
@pytest.mark.parametrize("operation", ["dist", "log", "exp"])
@pytest.mark.parametrize("metric", METRICS)
def test_two_derivatives_at_repeated_eigenvalues(metric, operation, spectra):
    manifold = SPD(3, metric=metric)
    x, y = (
        s[0] * torch.eye(3, dtype=F64) if len(set(s)) == 1 else exact.with_spectrum(s)
        for s in spectra
    )
    dx, dy, weights = manopt.Symmetric(3).random_point(3, dtype=F64)
    inputs = x, dx, y - torch.eye(3) if operation == "exp" else y, dy, weights
    formula = {"dist": exact.spd_square, "log": exact.spd_log, "exp": exact.spd_exp}[operation]

    def reference(t):
        value = formula(metric, matrices[0] + t * matrices[1], matrices[2] + t * matrices[3])
        return value if operation == "dist" else mpmath.fdot(value, matrices[4])

    matrices = [exact.matrix(a) for a in inputs]
    expected = [float(a) for a in exact.derivatives(reference)]
    for dtype in (F64, F32):  # These inputs are well conditioned, so one reference serves both.
        x, dx, y, dy, weights = rounded(dtype, *inputs)
        t = torch.zeros((), dtype=dtype, requires_grad=True)
        a, b = x + t * dx, y + t * dy
        if operation != "dist":
            value = (getattr(manifold, operation)(a, b) * weights).sum()
        elif x.equal(y):  # dist has a corner here, so no chain rule bends its square correctly.
            value = manifold.inner(a, manifold.log(a, b), manifold.log(a, b))
        else:
            value = manifold.dist(a, b) ** 2
        (first,) = torch.autograd.grad(value, t, create_graph=True)
        (second,) = torch.autograd.grad(first, t)
        limit = rounding(dtype) * max(1, *map(abs, expected)) * pick(dtype, 1, 100)
        assert [value.item(), first.item(), second.item()] == pytest.approx(expected, abs=limit)


@over([SPD(4, metric=m) for m in METRICS] + [SPD(3, metric=m, field="complex") for m in METRICS])
def test_distance_between_ill_conditioned_matrices(manifold, dtype):
    condition = pick(dtype, 1e6, 1e12)
    for _ in range(4):
        pair = (exact.conditioned(manifold.n, condition, manifold.field) for _ in range(2))
        assert_distance(manifold, *rounded(dtype, *pair), pick(dtype, 1e-6, 1e-5))


@pytest.mark.parametrize("scales", [(1e-20, 1e-20), (1e20, 1e20), (1e-20, 1e20), (1e20, 1e-20)])
@over([*CONES[:4], manopt.Positive(2, 2), FACTORS[0]])
def test_distance_at_extreme_scales(manifold, scales, dtype):
    x, y = manifold.random_point(2, dtype=F64)
    # The flat metrics subtract logarithms, which here are 46 and rounded accordingly.
    assert_distance(manifold, *rounded(dtype, scales[0] * x, scales[1] * y), 4 * rounding(dtype))


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@over([*CONES[:4], manopt.Positive(2, 2)])
def test_tiny_distances_at_extreme_scales(manifold, scale, dtype):
    x, y = exact.neighbours(manifold, pick(dtype, 1e-4, 1e-8))
    assert_distance(manifold, *rounded(dtype, scale * x, scale * y), pick(dtype, 1e-5, 1e-7))


@pytest.mark.parametrize("least", [0, -1e-3])
@over(CONES[:4])
def test_a_matrix_that_is_not_definite_is_an_error(manifold, least, dtype):
    eye, flat = torch.eye(3, dtype=dtype), torch.tensor([1, 2, least], dtype=dtype).diag()
    assert not manifold.contains(flat)
    for operation in (manifold.dist, manifold.log):
        for pair in ((eye, flat), (flat, eye)):
            with pytest.raises(ValueError, match="positive definite"):
                operation(*pair)


@pytest.mark.parametrize(
    ("manifold", "x", "v", "limit"),
    [
        (SPD(2), [[1, 0], [0, 1]], [[0, 40], [40, 0]], "condition number"),
        (SPD(2, metric="log-euclidean"), [[1, 0], [0, 1]], [[1e3, 0], [0, 0]], "positive definite"),
        (SPD(2, metric="log-cholesky"), [[1, 0], [0, 1]], [[-1e4, 0], [0, 0]], "positive definite"),
        (SPD(2, metric="bures-wasserstein"), [[1, 0], [0, 1]], [[-3, 0], [0, 0]], "geodesic ends"),
        (manopt.Positive(2), [1, 1], [1e3, 0], "overflow"),
        (manopt.Positive(2), [1, 1], [-1e3, 0], "underflow"),
        (manopt.Simplex(2), [0.5, 0.5], [1, -1], "geodesic ends"),
    ],
)
def test_a_geodesic_that_runs_out_is_an_error(manifold, x, v, limit, dtype):
    with pytest.raises(ValueError, match=limit):
        manifold.exp(torch.tensor(x, dtype=dtype), torch.tensor(v, dtype=dtype))


# Hyperbolic space. Rounding a point at radius r moves it by about ε·exp(r).


@pytest.mark.parametrize("other", ["origin", "far", "neighbour"])
@over(HYPERBOLIC)
def test_dist_and_log_far_from_the_origin(manifold, other, dtype):
    radius, rel = pick(dtype, (10, 1e-6), (20, 1e-7))
    for _ in range(4):
        x = exact.far_out(manifold, radius)
        if other == "neighbour":
            y = manifold.exp(x, manifold.random_tangent(x) / 10)
        else:
            y = exact.far_out(manifold, radius if other == "far" else 0)
        x, y = rounded(dtype, x, y)
        for a, b in ((x, y), (y, x)):
            assert_distance(manifold, a, b, rel)
            expected = exact.tensor(exact.hyperbolic_log(manifold, a, b), a)
            size = expected.norm()
            if isinstance(manifold, Lorentz):  # The entries of an outward vector of this length.
                size = exact.distance(manifold, a, b) * manifold.c**0.5 * a.norm()
            assert (manifold.log(a, b) - expected).norm() <= rel * size


@pytest.mark.parametrize("length", [0.1, 3])
@over(HYPERBOLIC)
def test_exp_far_from_the_origin_misses_by_no_more_than_rounding(manifold, length, dtype):
    radius = pick(dtype, 10, 20)
    for _ in range(4):
        x = exact.far_out(manifold, radius)
        x, v = rounded(dtype, x, length / manifold.c**0.5 * manifold.random_tangent(x))
        miss = exact.distance(manifold, manifold.exp(x, v), exact.hyperbolic_exp(manifold, x, v))
        assert miss * manifold.c**0.5 < 2 * torch.finfo(dtype).eps * math.exp(radius + length)


@over(HYPERBOLIC)
def test_past_the_stated_radius_is_an_error(manifold, dtype):
    limit, origin = pick(dtype, 15, 25), manifold.origin(dtype=dtype)
    unit = manifold.random_tangent(origin) / manifold.c**0.5
    inside = manifold.exp(origin, (limit - 0.5) * unit)
    assert_distance(manifold, origin, inside, 1e-6)
    (outside,) = rounded(
        dtype, exact.tensor(exact.hyperbolic_exp(manifold, origin, (limit + 1) * unit), origin)
    )
    for operation, a, b in [
        (manifold.exp, origin, (limit + 1) * unit),
        (manifold.exp, origin, 1e4 * unit),
        (manifold.dist, origin, outside),
        (manifold.log, origin, outside),
        (manifold.log, outside, origin),
        (manifold.mobius_add, inside, inside),
    ]:
        with pytest.raises(ValueError, match=f"within {limit}/√c"):
            operation(a, b)


@over([Lorentz(5, c=0.2), PoincareBall(5, c=0.2)])
def test_projecting_huge_noise_gives_a_point(manifold, dtype):
    x = manifold.project(1e6 * torch.randn(200, *manifold.shape, dtype=dtype))
    assert manifold.contains(x).all()


@over([m for m in MANIFOLDS if len(leaves_of(m)) == 1 and m.__module__.startswith("manopt")])
def test_projecting_zero_or_rank_one_gives_a_usable_point(manifold, dtype):
    ones = torch.ones_like(manifold.random_point(dtype=dtype))
    corner = (torch.arange(ones.numel()) == 0).reshape(ones.shape) * ones
    x = manifold.project(torch.stack([0 * ones, ones, -ones, corner]))
    assert manifold.contains(x).all()
    assert manifold.contains(manifold.retract(x, manifold.random_tangent(x) / 100)).all()
