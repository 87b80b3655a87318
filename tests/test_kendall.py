"""Shapes, against Procrustes analysis in NumPy, and the sphere of triangles."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support import F64, close, rounding

import manopt
from manopt import KendallShape

slow = pytest.mark.slow


def preshape(a):
    a = a - a.mean(0)
    return a / np.linalg.norm(a)


def fit(a, reference):
    """The partial Procrustes fit, by complex numbers in the plane and by SciPy in space."""
    a = preshape(a)
    if a.shape[1] == 3:
        return Rotation.align_vectors(reference, a)[0].apply(a)
    z = a @ [1, 1j]
    z = z * np.exp(1j * np.angle(np.vdot(z, reference @ [1, 1j])))
    return np.stack([z.real, z.imag], -1)


def procrustes_mean(shapes, weight):
    """Generalised Procrustes analysis: fit all to the mean, average by `weight(ρ)`, and repeat."""
    mean = preshape(shapes[0])
    for _ in range(40):
        fits = [fit(a, mean) for a in shapes]
        mean = preshape(sum(weight(np.arccos(min(np.vdot(a, mean), 1))) * a for a in fits))
    return mean


def placed(x):
    """The same shapes, somewhere else."""
    batch, m = x.shape[:-2], x.shape[-1]
    turns = manopt.SpecialOrthogonal(m).random_point(*batch, dtype=F64).to(x)
    return (1 + torch.rand(*batch, 1, 1)).to(x) * x @ turns + torch.randn(*batch, 1, m).to(x)


def of_rank(manifold, rank, *batch, dtype=F64):
    a = torch.randn(*batch, *manifold.shape, dtype=F64)
    a[..., rank:] = 0
    return manifold.project(placed(a)).to(dtype)


def mirrored(x):
    return torch.cat([-x[..., :1], x[..., 1:]], -1)


@pytest.mark.parametrize("m", [2, pytest.param(3, marks=slow)])
def test_the_mean_is_generalised_procrustes_analysis(m, device):
    manifold = KendallShape(6, m)
    raw = placed(manifold.random_point(dtype=F64) + 0.08 * torch.randn(5, 6, m, dtype=F64))
    mean = manifold.frechet_mean(manifold.project(raw.to(device)))
    expected = procrustes_mean(raw.numpy(), lambda rho: 1 / np.sinc(rho / np.pi))
    assert manifold.dist(mean, expected) < 1e-11
    fits = np.stack([fit(a, mean.cpu().numpy()) for a in raw.numpy()])
    close(manifold.align(raw.to(device), mean).cpu(), torch.from_numpy(fits))


@slow
@pytest.mark.parametrize("m", [2, 3])
@pytest.mark.parametrize("weight", [np.ones_like, np.cos], ids=["partial", "full"])
def test_the_procrustes_means_differ_at_third_order(m, weight):
    manifold = KendallShape(6, m)
    centre, scatter = manifold.random_point(dtype=F64), torch.randn(7, 6, m, dtype=F64)

    def gap(spread):
        shapes = manifold.project(placed(centre + spread * scatter))
        return manifold.dist(manifold.frechet_mean(shapes), procrustes_mean(shapes.numpy(), weight))

    assert math.log10(gap(1e-2) / gap(1e-3)) == pytest.approx(3, abs=0.1)


def test_triangles_form_a_sphere_of_radius_one_half():
    manifold = KendallShape(3, 2)
    x = manifold.random_point(2, 20, dtype=F64)
    helmert = torch.tensor([[3**0.5, -(3**0.5), 0], [1, 1, -2]], dtype=F64) / 6**0.5
    z, w = torch.view_as_complex(helmert @ x).unbind(-1)
    hopf = torch.stack([2 * (z * w.conj()).real, 2 * (z * w.conj()).imag, z.abs() ** 2], -1)
    hopf[..., 2] -= w.abs() ** 2
    close(manifold.dist(*x), (hopf[0] * hopf[1]).sum(-1).acos() / 2)


@pytest.mark.parametrize(("m", "ranks"), [(2, (1, 2)), (3, (1, 1)), (3, (1, 3)), (3, (2, 2))])
def test_flat_and_collinear_shapes(m, ranks, dtype):
    manifold, atol = KendallShape(5, m), rounding(dtype)
    x, y = (of_rank(manifold, rank, 10, dtype=dtype) for rank in ranks)
    overlap = (x.mT @ y).double()
    values = torch.linalg.svdvals(overlap)
    cosine = values[:, :-1].sum(-1) + overlap.det().sign() * values[:, -1]
    for a, b in [(x, y), (y, x)]:
        v = manifold.log(a, b)
        assert manifold.is_tangent(a, v).all()
        assert manifold.is_tangent(a, manifold.random_tangent(a)).all()
        close(manifold.dist(a, b).cos().double(), cosine, atol)
        close(manifold.norm(a, v), manifold.dist(a, b), atol)
        assert manifold.dist(manifold.exp(a, v), b).max() < atol
    # In more dimensions than it spans, a rotation takes a shape to its mirror image.
    assert manifold.dist(x, placed(mirrored(x))).max() < atol


def test_tangents_at_shapes_of_any_width(dtype):
    manifold, widths = KendallShape(5, 3), torch.logspace(-17, 0, 200, dtype=F64)
    a = torch.randn(200, 5, 3, dtype=F64)
    a[..., 1:] *= widths[:, None, None]
    x = manifold.project(placed(a)).to(dtype)
    v = manifold.random_tangent(x)
    assert manifold.is_tangent(x, v).all()
    turns = x[:, None].double() @ manopt.SpecialOrthogonal(3).hat(torch.eye(3, dtype=F64))
    vertical = torch.linalg.qr(turns.flatten(2).mT).Q
    assert (v.double().flatten(1)[:, None] @ vertical)[widths > 1e-3].abs().max() < 10 * rounding(
        dtype
    )


def test_a_mirror_image_is_another_shape():
    manifold = KendallShape(6, 3)
    x = manifold.random_point(10, dtype=F64)
    close(manifold.dist(x, mirrored(x)), 2 * torch.linalg.svdvals(x)[:, -1].asin())


@pytest.mark.parametrize(
    "corners",
    [[[2, 0], [-1, 3**0.5], [-1, -(3**0.5)]], [[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]],
)
def test_a_regular_simplex_has_its_mirror_image_on_the_cut_locus(corners):
    manifold = KendallShape(*np.shape(corners))
    x = manifold.project(placed(torch.tensor(corners, dtype=F64).expand(10, -1, -1)))
    y, angle = manifold.project(placed(mirrored(x))), math.acos(1 - 2 / x.shape[-1])
    close(manifold.dist(x, y), torch.full((10,), angle, dtype=F64))
    assert manifold.dist(manifold.exp(x, manifold.log(x, y)), y).max() < 1e-13
    # A subgradient of the distance is minus the direction of one of the shortest geodesics.
    slope = manopt.gradient(lambda z: manifold.dist(z, y))(x)
    assert manifold.dist(manifold.exp(x, -angle * slope), y).max() < 1e-12


@slow
@pytest.mark.parametrize("ranks", [(1, 1, 1), (2, 2, 2), (1, 2, 3)])
def test_the_mean_of_flat_and_collinear_shapes(ranks):
    manifold = KendallShape(5, 3)
    near = manifold.random_point(dtype=F64) * torch.tensor([1, 0.3, 0.2])
    near = near + 0.03 * torch.randn(3, 5, 3, dtype=F64)
    shapes = manifold.project(placed(near * (torch.arange(3) < torch.tensor(ranks)[:, None, None])))
    mean = manifold.frechet_mean(shapes)
    close(manifold.log(mean, shapes).sum(0), torch.zeros_like(mean), 1e-11)
    assert torch.linalg.matrix_rank(mean, atol=1e-9) == max(ranks)


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-140, 0), (2.0**124, 0), (1, 2.0**23)])
def test_position_and_size_cost_no_digits(scale, offset):
    manifold, a = KendallShape(7, 2), torch.randint(-8, 8, (7, 2))
    close(manifold.project(scale * a + offset), torch.tensor(preshape(a.numpy())).float(), 2e-7)


def test_the_argument_dim_is_not_the_attribute():
    manifold = KendallShape(landmarks=5, dim=3)
    assert (manifold.landmarks, manifold.shape, manifold.dim) == (5, (5, 3), 8)
    assert manifold.to_config() == {"type": "KendallShape", "landmarks": 5, "dim": 3}
    assert eval(repr(manifold)) == pickle.loads(pickle.dumps(manifold)) == manifold
    with pytest.raises(ValueError, match="each row of a point is one landmark"):
        KendallShape(3, 5)
    with pytest.raises(ValueError, match="landmarks must be at least 3"):
        KendallShape(2, 2)


@slow
@pytest.mark.parametrize("shape", [(3, 1), (3, 3), (4, 3), (6, 4)])
def test_the_extreme_sizes_pass_the_check(shape):
    # In the middle two, the cut locus is often nearer than the check's first step.
    for seed in range(4):
        generator = torch.Generator().manual_seed(seed)
        assert manopt.check_manifold(KendallShape(*shape), generator=generator).passed


def test_a_geodesic_takes_the_raw_landmarks_that_log_and_dist_take():
    M = KendallShape(5, 3)
    x, y = 3 * torch.randn(2, 5, 3, dtype=F64) + 10
    close(M.exp(x, M.log(x, y)), M.align(y, x))
    close(M.dist(x, M.geodesic(x, y, 0.25)), M.dist(x, y) / 4)
