"""Derivatives at inputs of low rank, at coincident points and at the cut locus."""

import cmath
import math

import mpmath
import pytest
import torch
from derivatives import (
    ALL_MODES,
    backward_twice,
    disagreements,
    dual_of_backward,
    forward_of_reverse,
    forward_twice,
    reverse_of_forward,
    reverse_twice,
    times,
    wave,
)
from support import F64, MASS, close, each, over, scaled

import manopt
from manopt import Grassmann, Orthogonal, Product, SpecialOrthogonal, Sphere, Stiefel

slow = pytest.mark.slow
ZERO = torch.zeros((), dtype=F64)
PLANAR = torch.tensor([[2.0, 0, 0], [-2, 2, -1], [0, 2, -1]], dtype=F64)


def test_the_nearest_rotation_to_a_matrix_of_rank_two(dtype):
    def exact(t):
        u, _, vh = mpmath.svd_r(mpmath.matrix(PLANAR.tolist()) + t * mpmath.eye(3))
        return (u * mpmath.diag([1, 1, mpmath.det(u * vh)]) * vh)[0, 1]

    with mpmath.workdps(60):
        expected = [float(mpmath.diff(exact, 0, n, h=mpmath.mpf(10) ** -15)) for n in (1, 2)]
    assert expected == pytest.approx([0.437358, -0.374105], abs=1e-6)

    def f(t):
        return SpecialOrthogonal(3).project(PLANAR.to(dtype) + t * torch.eye(3, dtype=dtype))[0, 1]

    tol = 100 * torch.finfo(dtype).eps
    assert not disagreements(f, (), ALL_MODES, expected, tol, dtype)


def with_values(spectra, rows, dtype=F64):
    """Random matrices with these singular values, whose product has the determinant's sign."""
    values = torch.tensor(spectra, dtype=dtype)
    count, n = values.shape
    group = manopt.SpecialUnitary if dtype.is_complex else SpecialOrthogonal
    u, v = (group(size).random_point(count, dtype=F64) for size in (rows, n))
    return u[..., :n] * values.unsqueeze(-2) @ v


LOW_RANK = [[2, 1, 0], [1, 1, 0], [2, 1, 1e-12], [2, 2, -1], [1, 1, 1]]


@slow
@pytest.mark.parametrize(
    ("manifold", "spectra"),
    [
        (SpecialOrthogonal(2), [[1, 0], [2, -1]]),
        (SpecialOrthogonal(3), LOW_RANK),
        (SpecialOrthogonal(4), [[2, 1, 1, 0], [1, 1, 1, -0.5]]),
        (manopt.SpecialUnitary(3), LOW_RANK[:3]),
    ],
    ids=lambda a: repr(a) if isinstance(a, manopt.Manifold) else "",
)
def test_a_projection_that_is_smooth_at_low_rank(manifold, spectra):
    a = with_values(spectra, manifold.n, manifold.random_point(dtype=F64).dtype)
    change = torch.randn_like(a) / 2
    assert not disagreements(lambda t: wave(manifold.project(a + times(t, change))), (len(a),))


@pytest.mark.parametrize(
    ("manifold", "values"),
    [
        (SpecialOrthogonal(3), [1, 0, 0]),
        (SpecialOrthogonal(3), [2, 1, -1]),
        (Orthogonal(3), [1, 0, 0]),
        (Stiefel(5, 3), [2, 1, 0]),
        (Stiefel(5, 3), [0, 0, 0]),
    ],
    ids=repr,
)
def test_among_many_nearest_points_the_distance_has_a_subgradient(manifold, values, dtype):
    a = with_values([values] * 20, manifold.n).to(dtype).requires_grad_()
    x = manifold.project(a)
    (through,) = torch.autograd.grad(wave(x).sum(), a, retain_graph=True)
    assert through.abs().max() < 10  # No rounding is divided by rounding.
    (gradient,) = torch.autograd.grad((a - x).square().sum() / 2, a)
    close(gradient, a - x, 1e-5)


@slow
def test_planar_shapes_in_space():
    M = manopt.KendallShape(5, 3)
    x, y = M.project(torch.randn(2, 4, 5, 3, dtype=F64) * torch.tensor([1, 1, 0]))
    y = y @ SpecialOrthogonal(3).random_point(4, dtype=F64)
    y, u, v = M.project(x + 0.3 * M.align(y, x)), *torch.randn(2, 4, 5, 3, dtype=F64) / 8

    def f(t):
        here, there = M.project(x + times(t, u)), M.project(y + times(t, v))
        return M.dist(here, there) + wave(M.log(here, there)) + wave(M.align(there, here))

    assert not disagreements(f, (4,))


@slow
@pytest.mark.parametrize("shape", [(5, 4), (4, 6)])
def test_the_nearest_matrix_of_lower_rank(shape):
    M = manopt.FixedRank(*shape, 2)
    a = with_values([[3, 2, 1, 0.5], [2, 2, 1, 1], [2, 1, 0, 0], [1, 1, 0, 0]], max(shape))
    a, change = a if shape[0] > shape[1] else a.mT, torch.randn(4, *shape, dtype=F64) / 2
    assert not disagreements(lambda t: wave(M.to_dense(M.from_dense(a + times(t, change)))), (4,))


@slow
@pytest.mark.parametrize("sizes", [(4, 3, 3), (7, 2, 2)])
def test_the_higher_order_svd_of_a_tensor_that_has_the_ranks(sizes):
    M = manopt.Tucker(sizes, (2, 2, 2))
    tied = torch.zeros(sizes, dtype=F64)
    tied[0, 0, 0] = tied[1, 1, 1] = 1
    a = torch.stack([tied, M.to_dense(M.random_point(dtype=F64))])
    change = torch.randn_like(a) / 4
    assert not disagreements(lambda t: wave(M.to_dense(M.from_dense(a + times(t, change)))), (2,))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_rank_that_falls_short_has_no_gradient_and_spoils_no_other(dtype):
    left, right, weights = (torch.randn(2, n, 2, dtype=dtype) for n in (5, 2, 5))
    left[0] = left[0, :, :1] * torch.tensor([1, 0.3], dtype=dtype)
    matrix, tensor = manopt.FixedRank(5, 2, 2), manopt.Tucker((5, 2), (2, 2))
    for M, point in (
        (matrix, lambda a: matrix.from_factors(a, right)),
        (matrix, lambda a: matrix.from_dense(a @ right.mT)),
        (tensor, lambda a: tensor.from_factors(torch.eye(2, dtype=dtype), [a, right])),
        (tensor, lambda a: tensor.from_dense(a @ right.mT)),
    ):
        dense = M.to_dense(point(left.requires_grad_()))
        (gradient,) = torch.autograd.grad(dense, left, weights)
        assert dense.isfinite().all()
        assert gradient[0].isnan().all()
        assert torch.allclose(gradient[1], weights[1] @ right[1], atol=1e-3)


COINCIDENT = [
    Sphere(3),
    *(
        pytest.param(m, marks=slow)
        for m in (
            manopt.Euclidean(),
            Product((Sphere(3), manopt.Oblique(2, 2))),
            Grassmann(4, 2),
            SpecialOrthogonal(4),
            manopt.SpecialEuclidean(3),
            manopt.SPD(2),
            manopt.PoincareBall(2),
        )
    ),
]


def departure(manifold, dtype=F64):
    """A point, and a curve that leaves it at unit speed."""
    x = manifold.random_point(dtype=dtype)
    v = manifold.random_tangent(x)
    v = scaled(1 / manifold.norm(x, v), v)
    return x, lambda t: manifold.retract(x, times(t, v))


@pytest.mark.parametrize("manifold", COINCIDENT, ids=repr)
def test_a_smooth_function_of_the_distance_at_zero(manifold, dtype):
    x, curve = departure(manifold, dtype)

    def f(t):
        d = manifold.dist(x, curve(t)) if dtype == F64 else manifold.dist(curve(0 * t), curve(t))
        return (2 + t) * d.cos() + 3 * d**2

    modes = backward_twice, forward_of_reverse, reverse_twice
    assert not disagreements(f, (), modes, (1, 4), 1000 * torch.finfo(dtype).eps, dtype)


@pytest.mark.parametrize(
    "manifold", [*COINCIDENT, pytest.param(manopt.SpecialUnitary(2), marks=slow)], ids=repr
)
def test_the_hessian_of_a_kernel_whose_slope_cancels_at_zero(manifold, dtype):
    x = manifold.random_point(dtype=dtype)
    basis = manifold.random_tangent(x), manifold.random_tangent(x)
    metric = torch.stack([manifold.inner(x, u, v) for u in basis for v in basis]).view(2, 2)

    def matern(t):  # 1 − d² / 2 + O(d³)
        v = each(lambda a, b: t[0] * a + t[1] * b, *basis)
        dist = manifold.dist(manifold.retract(x, scaled(0, v)), manifold.retract(x, v))
        d = torch.stack([dist, manifold.norm(x, v)])
        return (1 + d) * (-d).exp()

    hessians = torch.func.hessian(matern)(torch.zeros(2, dtype=dtype))
    close(hessians, -metric.expand(2, 2, 2), 1000 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("manifold", COINCIDENT, ids=repr)
def test_a_second_derivative_across_the_kink_is_refused(manifold, either_path):
    _, curve = departure(manifold)

    def f(t):
        return manifold.dist(curve(0 * t), curve(t))

    t = ZERO.clone().requires_grad_()
    assert torch.autograd.grad(f(t), t)[0] == 0
    for mode in backward_twice, forward_of_reverse, reverse_twice:
        with pytest.raises(NotImplementedError, match="no second derivative at x = y"):
            mode(f, ZERO)
    for mode in dual_of_backward, forward_twice, reverse_of_forward:
        with pytest.raises(NotImplementedError, match="cannot find the second derivative"):
            mode(f, ZERO)


@over([Sphere(3), manopt.Oblique(3, 2)])
def test_the_diagonal_of_a_table_of_distances_is_no_kink(manifold):
    x = manifold.random_point(3, dtype=F64)
    v = manifold.random_tangent(x)

    def f(t):
        y = manifold.retract(x, t * v)
        return manifold.dist(y[:, None], y).sum()

    assert not disagreements(f)
    assert torch.func.hessian(f)(ZERO).item() == pytest.approx(backward_twice(f, ZERO)[1].item())


def test_one_factor_at_zero_is_no_kink(dtype):
    M, x = Product((Sphere(2), manopt.Euclidean())), torch.tensor([1, 0], dtype=dtype)

    def f(t):  # √(t² + 4)
        return M.dist((x, x[1]), (torch.stack([t.cos(), t.sin()]), 2 * x[0]))

    modes = backward_twice, forward_of_reverse, reverse_twice
    assert not disagreements(f, (), modes, (0, 0.5), 1e-6, dtype)


def flipped(count):
    """Negates the first columns of a matrix."""
    return lambda m, x: torch.cat([-x[..., :count], x[..., count:]], -1)


def negated(manifold, x):
    return -x


def right_angles(count):
    """Swaps the first columns of a frame for ones that are orthogonal to it."""

    def far(manifold, x):
        across = manifold.project(manifold.to_tangent(x, torch.randn_like(x)))
        return torch.cat([across[..., :count], x[..., count:]], -1) @ mixing(x)

    return far


def mixing(x):
    return Orthogonal(x.shape[-1]).random_point(len(x), dtype=F64).to(x)


def orthogonal_factor(manifold, x):
    return (noise := torch.randn_like(x)) - x @ torch.linalg.lstsq(x, noise).solution


def orthogonal_shape(manifold, x):
    return manifold.project(manifold.random_tangent(x))


CUT_LOCUS = {
    "complements": (Grassmann(4, 2), right_angles(2)),
    "two half turns": (SpecialOrthogonal(4), negated),
    "antipodes": (Sphere(3), negated),
    "antipodes in one column": (manopt.Oblique(3, 2), flipped(1)),
    "one right angle": (Grassmann(5, 2), right_angles(1)),
    "complex right angle": (Grassmann(4, 2, field="complex"), right_angles(1)),
    "weighted complements": (Grassmann(5, 2, B=MASS), right_angles(2)),
    "half turn of the plane": (SpecialOrthogonal(2), negated),
    "half turn in space": (SpecialOrthogonal(3), flipped(2)),
    "one half turn of two": (Orthogonal(4), flipped(2)),
    "two half turns and an axis": (SpecialOrthogonal(5), flipped(4)),
    "rigid half turn": (manopt.SpecialEuclidean(3), flipped(2)),
    "unitary": (manopt.Unitary(3), negated),
    "SU(2)": (manopt.SpecialUnitary(2), negated),
    "centre of SU(3)": (manopt.SpecialUnitary(3), lambda m, x: x * cmath.exp(2j * math.pi / 3)),
    "frames of one column": (Stiefel(3, 1), negated),
    "orthogonal factors": (manopt.PSDFixedRank(5, 2), orthogonal_factor),
    "orthogonal shapes": (manopt.KendallShape(4, 2), orthogonal_shape),
    "shapes with no overlap": (
        manopt.KendallShape(6, 2),
        lambda m, x: m.project(orthogonal_factor(m, x)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (i > 2)) for i, name in enumerate(CUT_LOCUS)]
)
def test_the_gradient_at_the_cut_locus_is_a_subgradient(name, dtype):
    """The distance is the least of smooth lengths, so its graph lies below each tangent plane."""
    M, far = CUT_LOCUS[name]
    x = M.random_point(20, dtype=F64)
    y = far(M, x)
    here, there = (a.to(dtype.to_complex() if a.is_complex() else dtype) for a in (x, y))
    (egrad,) = torch.autograd.grad(M.dist(here, there.requires_grad_()).sum(), there)
    gradient = M.riemannian_gradient(y, egrad.to(y))
    assert M.norm(y, gradient).max() <= 1 + 1e-4
    h = 1e-4
    for v in gradient, -gradient, M.random_tangent(y):
        rise = (M.dist(x, M.retract(y, h * v)) - M.dist(x, y)) / h
        assert (rise <= M.inner(y, gradient, v) + 10 * h).all()
    slope = torch.func.jvp(lambda b: M.dist(here, b), (there.detach(),), (v.to(there),))[1]
    close(slope.double(), M.inner(y, gradient, v), 1e-4)


@slow
@pytest.mark.parametrize(
    "name", ["one right angle", "half turn in space", "one half turn of two", "antipodes"]
)
def test_two_derivatives_just_short_of_the_cut_locus(name):
    M, far = CUT_LOCUS[name]
    x = M.random_point(3, dtype=F64)
    y = M.geodesic(x, far(M, x), 0.99)
    v = M.random_tangent(y) / 10

    def f(t):
        there = M.retract(y, times(t, v))
        return M.dist(x, there) + wave(M.log(x, there))

    assert not disagreements(f, (3,))


@slow
@over([Product((Grassmann(4, 2), Sphere(2)))])
def test_a_compiled_gradient_at_coincident_points(manifold, compiler):
    x = manifold.random_point(2, dtype=F64)
    y = each(lambda a: a[:1].expand_as(a).clone(), x)

    def f(t):
        return manifold.dist(each(lambda a: a + t * a.roll(1, -1), x), y).square().sum()

    t = ZERO.clone().requires_grad_()
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
    close(torch.autograd.grad(compiled(t), t), torch.autograd.grad(f(t), t))


@slow
def test_compiled_transforms_at_repeated_singular_values(compiler):
    M = SpecialOrthogonal(4)
    x, change = M.random_point(dtype=F64), torch.randn(4, 4, dtype=F64)

    def f(t):
        return M.project(x + t * change)[0, 1]

    for transform, whole in (torch.func.grad, True), (torch.func.jacfwd, False):
        torch.compiler.reset()
        slope = torch.compile(transform(f), backend="aot_eager", fullgraph=whole)(ZERO)
        close(slope, M.to_tangent(x, change)[0, 1])
