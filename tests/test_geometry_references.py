"""Geometry against geoopt, SciPy, mpmath and closed forms."""

import math

import geoopt
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from scipy.spatial.transform import Rotation
from support import F64, close, over, rounding

from manopt import Grassmann, Orthogonal, SpecialOrthogonal, Sphere, Stiefel, Unitary


def test_sphere_agrees_with_geoopt():
    ours, theirs = Sphere(6), geoopt.Sphere()
    x, y = ours.random_point(2, 9, dtype=F64)
    v = ours.random_tangent(x)
    close(ours.to_tangent(x, y), theirs.proju(x, y))
    close(ours.retract(x, v), theirs.retr(x, v))
    close(ours.exp(x, v), theirs.expmap(x, v))
    close(ours.log(x, y), theirs.logmap(x, y))
    close(ours.dist(x, y), theirs.dist(x, y))
    close(ours.transport(x, y, v), theirs.transp(x, y, v))


def test_stiefel_agrees_with_geoopt():
    ours, theirs = Stiefel(7, 3, retraction="qr"), geoopt.EuclideanStiefel()
    x, y = ours.random_point(2, 4, dtype=F64)
    v = ours.random_tangent(x)
    close(ours.to_tangent(x, y), theirs.proju(x, y))
    close(ours.retract(x, v), theirs.retr(x, v))
    close(ours.exp(x, v), theirs.expmap(x, v))
    close(ours.transport(x, y, v), theirs.transp(x, y, v))
    close(ours.project(x + y), theirs.projx(x + y))


@pytest.mark.parametrize("p", [1, 3, 7])
def test_cayley_is_the_transform_of_the_full_generator(p):
    manifold = Stiefel(7, p, retraction="cayley")
    x = manifold.random_point(dtype=F64)
    v, eye = 3 * manifold.random_tangent(x), torch.eye(7, dtype=F64)
    half = (eye - x @ x.T / 2) @ v @ x.T
    w = half - half.T
    close(manifold.retract(x, v), torch.linalg.solve(eye - w / 2, (eye + w / 2) @ x))


def test_grassmann_distance_is_the_norm_of_scipys_angles():
    manifold = Grassmann(9, 4)
    x, y = manifold.random_point(2, dtype=F64)
    angles = scipy.linalg.subspace_angles(x.numpy(), y.numpy())
    assert manifold.dist(x, y).item() == pytest.approx(np.linalg.norm(angles), abs=1e-12)


def test_grassmann_does_not_depend_on_the_basis():
    manifold = Grassmann(7, 3)
    x, y = manifold.random_point(2, dtype=F64)
    v, q = manifold.random_tangent(x), Orthogonal(3).random_point(dtype=F64)
    close(manifold.log(x, y @ q), manifold.log(x, y))
    close(manifold.parallel_transport(x, y @ q, v), manifold.parallel_transport(x, y, v) @ q)
    assert manifold.dist(x, x @ q) < 1e-14


@pytest.mark.parametrize("length", [1e-5, 0.01, 0.05, 0.5, 3])
def test_rotation_exp_and_log_agree_with_scipy(length):
    manifold = SpecialOrthogonal(5)
    x = manifold.random_point(dtype=F64)
    v = length * manifold.random_tangent(x)
    y = x @ torch.from_numpy(scipy.linalg.expm((x.T @ v).numpy()))
    close(manifold.exp(x, v), y, 1e-14)
    close(manifold.log(x, y), x @ torch.from_numpy(scipy.linalg.logm((x.T @ y).numpy()).real))


def test_nearest_rotation_agrees_with_scipy():
    for a in torch.randn(20, 3, 3, dtype=F64):
        expected = Rotation.align_vectors(a.T.numpy(), np.eye(3))[0].as_matrix()
        close(SpecialOrthogonal(3).project(a), torch.from_numpy(expected), 1e-10)


def exact_distance(manifold, x, y):
    """In 60 digits, between the points of the manifold that are nearest to the rounded ones."""
    with mpmath.workdps(60):
        x, y = (mpmath.matrix(a.reshape(len(a), -1).tolist()) for a in (x, y))
        x, y = (u * v for u, _, v in (mpmath.svd(x), mpmath.svd(y)))
        overlap = x.H * y
        if isinstance(manifold, Grassmann):
            cosines = mpmath.svd(overlap, compute_uv=False)
        else:
            cosines = mpmath.eigh((overlap + overlap.H) / 2, eigvals_only=True)
        return float(mpmath.sqrt(sum(mpmath.acos(min(c, 1)) ** 2 for c in cosines)))


@over(
    [
        Sphere(5),
        Grassmann(7, 3),
        SpecialOrthogonal(3),
        Orthogonal(4),
        Unitary(3),
        Sphere(3, field="complex"),
        Grassmann(5, 3, field="complex"),
    ]
)
def test_tiny_distances_keep_their_digits(manifold, dtype):
    length, rel = (1e-4, 1e-5) if dtype == torch.float32 else (1e-8, 1e-7)
    x = manifold.random_point(dtype=F64)
    y = manifold.exp(x, length * manifold.random_tangent(x))
    if isinstance(manifold, Grassmann):
        y = y @ Orthogonal(3).random_point(dtype=F64).to(y)
    x, y = (a.to(dtype.to_complex() if a.is_complex() else dtype) for a in (x, y))
    expected = pytest.approx(exact_distance(manifold, x, y), rel=rel, abs=0)
    assert manifold.dist(x, y).item() == expected
    assert manifold.norm(x, manifold.log(x, y)).item() == expected


@pytest.mark.parametrize("short", [0, 1e-14, 1e-9, 1e-5, 0.049, 0.051])
@pytest.mark.parametrize(("n", "planes"), [(2, 1), (3, 1), (4, 2), (7, 2)])
def test_log_at_and_near_a_half_turn(n, planes, short, dtype):
    manifold, angle = SpecialOrthogonal(n), math.pi - short
    turn = torch.tensor([[0, -angle], [angle, 0]], dtype=F64)
    generator = torch.block_diag(*[turn] * planes, torch.zeros(n - 2 * planes, n - 2 * planes))
    x, basis = manifold.random_point(2, dtype=F64)
    x, y = x.to(dtype), (x @ basis @ generator.matrix_exp() @ basis.T).to(dtype)
    v = manifold.log(x, y)
    close(manifold.exp(x, v), y, max(rounding(dtype), 2e-12))
    allowed = max(100 * rounding(dtype), 1e-11)  # At 0.051, rounding grows by π / sin³ θ.
    assert v.norm().item() == pytest.approx(angle * math.sqrt(2 * planes), abs=allowed)


def test_log_of_an_exact_half_turn():
    manifold, eye = SpecialOrthogonal(4), torch.eye(4, dtype=F64)
    close(manifold.exp(eye, manifold.log(eye, -eye)), -eye)
    close(torch.func.vmap(manifold.log)(eye[None], -eye[None])[0], manifold.log(eye, -eye))
    assert manifold.dist(eye, -eye).item() == pytest.approx(2 * math.pi)


@pytest.mark.parametrize("short", [0, 1e-20, 1e-12, 1e-6])
def test_log_at_and_near_the_antipode(short, dtype):
    sphere = Sphere(4)
    x = torch.cat([sphere.random_point(20, dtype=dtype), torch.eye(4, dtype=dtype)])
    for y in (sphere.retract(-x, short * sphere.random_tangent(x)), sphere.project(-3 * x)):
        v = sphere.log(x, y)
        assert sphere.is_tangent(x, v).all()
        close(sphere.norm(x, v), sphere.dist(x, y), rounding(dtype))
        close(sphere.exp(x, v), y, rounding(dtype))


def test_log_between_orthogonal_subspaces(dtype):
    manifold = Grassmann(6, 2)
    for basis in (torch.eye(6, dtype=dtype), Orthogonal(6).random_point(dtype=dtype)):
        for columns, angles in (([2, 3], 2), ([0, 4], 1)):
            x, y = basis[:, :2], basis[:, columns]
            v = manifold.log(x, y)
            end = manifold.exp(x, v)
            close(end @ end.T, y @ y.T, rounding(dtype))
            assert v.norm().item() == pytest.approx(math.pi / 2 * math.sqrt(angles), rel=1e-5)


def test_no_geodesic_joins_a_rotation_and_a_reflection():
    eye, mirror = torch.eye(3), torch.diag(torch.tensor([1.0, 1.0, -1.0]))
    assert Orthogonal(3).dist(eye, torch.stack([eye, mirror])).tolist() == [0, math.inf]
    with pytest.raises(ValueError, match="opposite signs"):
        Orthogonal(3).log(eye, mirror)
    assert not SpecialOrthogonal(3).contains(mirror)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_random_orthogonal_matrices_cover_both_components(n):
    share = (Orthogonal(n).random_point(4000).det() > 0).double().mean()
    assert abs(share - 0.5) < 0.03


@over([Sphere(3), Stiefel(3, 2), Grassmann(3, 1), Orthogonal(3), SpecialOrthogonal(3)])
def test_random_points_are_uniform(manifold):
    # Archimedes: each coordinate of a uniform unit vector in R³ is uniform on [−1, 1].
    for entry in manifold.random_point(3000, dtype=F64).flatten(1).T:
        assert scipy.stats.kstest(entry.numpy(), "uniform", args=(-1, 2)).pvalue > 1e-4


@over([Sphere(4), Stiefel(5, 3), Grassmann(5, 3), Orthogonal(3), SpecialOrthogonal(3)])
def test_projecting_degenerate_input_gives_a_point(manifold, dtype):
    ones, a = torch.ones(manifold.shape, dtype=dtype), torch.randn(manifold.shape, dtype=dtype)
    assert manifold.contains(manifold.project(torch.stack([0 * ones, ones]))).all()
    for scale in (torch.finfo(dtype).tiny * 1e3, torch.finfo(dtype).max / 10):
        close(manifold.project(scale * a), manifold.project(a), rounding(dtype))


def test_a_very_long_unit_vector():
    x = Sphere(3_000_000).random_point()
    assert x.double().norm().item() == pytest.approx(1, abs=1e-6)


@over([Stiefel(4, 2), Orthogonal(3), SpecialOrthogonal(3)])
def test_projection_has_two_derivatives_at_the_identity(manifold):
    eye = torch.eye(*manifold.shape, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(manifold.project, eye)
    assert torch.autograd.gradgradcheck(manifold.project, eye, check_fwd_over_rev=True)


@pytest.mark.parametrize("last", [-0.5, 0.0])
def test_nearest_rotation_is_differentiable_at_reflections_and_flat_data(last):
    a = torch.diag(torch.tensor([2.0, 2.0, last], dtype=F64)).requires_grad_()
    assert torch.autograd.gradcheck(SpecialOrthogonal(3).project, a)
