"""SU(n), against quaternions, searches by brute force, and the moments of Haar measure."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import F64, close, entries, rounding
from torch.func import jacfwd, jacrev

import manopt
from manopt import SpecialUnitary

C128, PI = torch.complex128, math.pi
slow = pytest.mark.slow


def with_angles(angles, count=8):
    basis = manopt.Unitary(len(angles)).random_point(count, dtype=F64)
    return basis * (1j * torch.tensor(angles, dtype=F64)).exp() @ basis.mH


def with_values(values, phase):
    """A matrix with these singular values, and this angle of its determinant."""
    n = len(values)
    u, v = SpecialUnitary(n).random_point(2, dtype=F64)
    return u * torch.tensor(values, dtype=F64) @ v * np.exp(1j * phase / n)


def least_length(angles):
    """Of all the choices of angles that sum to zero."""
    turns = np.array([*itertools.product(range(-2, 3), repeat=len(angles))])
    choices = angles + math.tau * turns
    return np.linalg.norm(choices[np.abs(choices.sum(-1)) < 1], axis=-1).min()


def test_su2_is_the_sphere_of_quaternions(dtype, device):
    group, sphere = SpecialUnitary(2), manopt.Sphere(2, field="complex")
    a = torch.randn(2, 20, 2, 2, dtype=dtype.to_complex(), device=device)
    column = torch.stack(
        [a[..., 0, 0] + a[..., 1, 1].conj(), a[..., 1, 0] - a[..., 0, 1].conj()], -1
    )
    x, q = group.project(a), sphere.project(column)
    close(x[..., 0], q, rounding(dtype))
    close(group.dist(*x), 2**0.5 * sphere.dist(*q), rounding(dtype))
    close(group.log(*x)[..., 0], sphere.log(*q), rounding(dtype))


@pytest.mark.parametrize("phase", [0.3, -2, PI - 1e-3, PI])
@pytest.mark.parametrize(
    "values", [(3, 2, 1), (1, 1, 1), (2, 2, 1), (5, 1, 1), (1, 1, 1e-9), (2, 1, 0), (1, 0, 0)]
)
def test_no_point_is_nearer_than_the_projection(values, phase):
    group, a = SpecialUnitary(3), with_values(values, phase)
    x = group.project(a)
    s, t = np.meshgrid(*[np.linspace(-PI, PI, 121)] * 2)
    best = (values[0] * np.cos(s) + values[1] * np.cos(t) + values[2] * np.cos(phase - s - t)).max()
    assert group.contains(x)
    assert (x.conj() * a).real.sum() >= best - 1e-12
    assert group.to_tangent(x, a).abs().max() < 1e-13


@slow
@pytest.mark.parametrize("n", [3, 5])
def test_the_projection_is_what_a_solver_finds_from_many_starts(n):
    group, a = SpecialUnitary(n), torch.randn(n, n, dtype=C128)
    result = manopt.minimize(
        lambda x: (x - a).abs().square().sum((-2, -1)), group, group.random_point(8, dtype=F64)
    )
    close(result.x[result.cost.argmin()], group.project(a), 1e-6)


CUT = [(PI, -PI), (math.tau / 3,) * 3, (PI, PI, 0), (PI / 2,) * 4, (PI,) * 4, (2.5, 2.5, -5)]
SMOOTH = [(0, 0, 0), (1, 1, -2), (PI, -PI / 2, -PI / 2), (2.9, 1.7, -4.6), (1.6, 1.4, 1.2, -4.2)]


@pytest.mark.parametrize("angles", CUT + SMOOTH)
def test_log_is_the_shortest_whose_angles_sum_to_zero(angles, dtype):
    group, atol = SpecialUnitary(len(angles)), len(angles) * rounding(dtype)
    z, x = with_angles(angles), group.random_point(dtype=F64)
    x, y, z = (a.to(dtype.to_complex()) for a in (x, x @ z, z))
    shortest = torch.full((8,), least_length(angles), dtype=dtype)
    v, turn = group.log(x, y), group.group_log(z)
    assert group.is_tangent(x, v).all()
    close(x @ (x.mH @ v).matrix_exp(), y, atol)
    close(turn.matrix_exp(), z, atol)
    for found in (group.dist(x, y), group.norm(x, v), torch.linalg.matrix_norm(turn)):
        close(found, shortest, atol)


@slow
@pytest.mark.parametrize("angles", CUT)
def test_the_gradient_on_the_cut_locus_follows_a_shortest_geodesic(angles):
    group = SpecialUnitary(len(angles))
    x = group.random_point(8, dtype=F64)
    y = x @ with_angles(angles)
    slope = group.riemannian_gradient(x, manopt.gradient(lambda z: group.dist(z, y))(x))
    close(group.exp(x, -least_length(angles) * slope), y, 1e-9)


def assert_two_derivatives(curve):
    zero, h = torch.zeros((), dtype=F64), 1e-3
    f = torch.stack([curve(zero + k * h) for k in range(-2, 3)], -1)
    first = f @ torch.tensor([1, -8, 0, 8, -1], dtype=F64) / (12 * h)
    second = f @ torch.tensor([-1, 16, -30, 16, -1], dtype=F64) / (12 * h * h)
    for inner in (jacrev, jacfwd):
        close(inner(curve)(zero), first, 1e-7, 1e-6)
        for outer in (jacrev, jacfwd):
            close(outer(inner(curve))(zero), second, 1e-6, 1e-5)


@slow
@pytest.mark.parametrize(
    ("values", "phase"),
    [
        ((1, 1, 1), 0),
        ((1, 1, 1), 2),
        ((2, 1, 0), 1),
        ((3, 3, 1), PI),  # The polar factor's determinant is −1, but the nearest point is smooth.
        ((2, 2, 1), PI / 2 + PI / 3),  # The last angle is a right angle.
    ],
)
def test_derivatives_of_the_projection(values, phase):
    group, a, change = SpecialUnitary(3), with_values(values, phase), torch.randn(3, 3, dtype=C128)
    assert_two_derivatives(lambda t: entries(group.project(a + t * change)))


@slow
@pytest.mark.parametrize("angles", SMOOTH)
def test_derivatives_of_the_logarithms_and_the_retraction(angles):
    group = SpecialUnitary(len(angles))
    x, y = group.identity(dtype=F64), with_angles(angles, 1)[0]
    v = group.random_tangent(y)

    def curve(t):
        z = group.retract(y, t * v)
        return entries(torch.stack([z, group.log(x, z), group.group_log(z)]))

    assert_two_derivatives(curve)


@pytest.mark.parametrize("n", [2, 3])
def test_random_points_have_the_moments_of_haar_measure(n):
    trace = SpecialUnitary(n).random_point(4000, dtype=F64).diagonal(dim1=-2, dim2=-1).sum(-1)
    # Each counts the invariants of a tensor power. The determinant is one, which U(n) lacks.
    for samples, expected in [(trace, 0), (trace.abs() ** 2, 1), (trace**n, 1)]:
        assert abs(samples.mean() - expected) < 4 * samples.std() / len(samples) ** 0.5


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_coordinates_are_in_an_orthogonal_basis_of_the_algebra(n):
    group, axes = SpecialUnitary(n), torch.eye(n * n - 1, dtype=F64)
    basis, x = group.hat(axes), group.identity(dtype=F64)
    assert group.is_tangent(x, basis).all()
    close(group.inner(x, basis[:, None], basis), 2 * axes)
    close(group.vee(basis + 1j * x), axes)
    close(group.group_exp(basis + 1j * x), basis.matrix_exp())


def test_a_unitary_matrix_with_another_determinant_is_no_point():
    group = SpecialUnitary(3)
    x = group.random_point(dtype=F64)
    assert group.contains(torch.stack([x, x * np.exp(1e-6j), -x])).tolist() == [True, False, False]
