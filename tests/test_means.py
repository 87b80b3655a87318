"""The Fréchet mean, against closed forms, pyriemann, SciPy and finite differences."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from pyriemann.geometry.mean import mean_logchol, mean_logeuclid, mean_riemann, mean_wasserstein
from scipy.spatial.transform import Rotation
from support import F64, WITH_LOG, close, each, invariants, leaves, over, parts, scaled

import manopt
from manopt import SPD, Euclidean, Lorentz, PoincareBall, Product, Sphere
from manopt.manifolds._inputs import per_point
from manopt.manifolds._linalg.lanczos import least_eigenpair


def cloud(manifold, *batch, dtype=F64):
    centre = manifold.random_point(dtype=dtype)
    x = each(lambda a: a.expand(*batch, *a.shape), centre)
    return manifold.retract(x, scaled(0.15, manifold.random_tangent(x)))


@over(WITH_LOG)
def test_the_weighted_logarithms_cancel_at_the_mean(manifold, dtype, device):
    points = each(lambda a: a.to(device), cloud(manifold, 5, 2, dtype=dtype))
    weights = torch.rand(5, 2, dtype=dtype, device=device)
    mean = manifold.frechet_mean(points, weights)
    assert manifold.contains(mean).tolist() == [True, True]
    for leaf, logs in zip(parts(manifold), leaves(manifold.log(mean, points)), strict=True):
        pull = (per_point(leaf, weights) * logs).sum(0)
        close(pull, torch.zeros_like(pull), 1e-11 if dtype == F64 else 1e-5)


@over(WITH_LOG)
def test_the_mean_of_two_lies_on_their_geodesic(manifold):
    points = cloud(manifold, 2)
    x, y = (each(lambda a, i=i: a[i], points) for i in range(2))
    assert (
        manifold.dist(manifold.frechet_mean(points, [3, 1]), manifold.geodesic(x, y, 0.25)) < 1e-10
    )
    assert manifold.dist(manifold.frechet_mean(each(lambda a: a[[0, 0, 0]], points)), x) < 1e-13


@over([m for m in WITH_LOG if len(parts(m)) == 1])
@pytest.mark.slow
def test_gradients_flow_to_points_and_weights(manifold):
    def mean(points, weights):
        return invariants(manifold, manifold.frechet_mean(manifold.project(points), weights))[0]

    inputs = cloud(manifold, 3).requires_grad_(), torch.rand(3, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(mean, inputs, eps=1e-5, atol=1e-6, fast_mode=True)


@pytest.mark.parametrize(
    ("metric", "peer"),
    [
        ("affine-invariant", lambda x, **w: mean_riemann(x, tol=1e-13, maxiter=500, **w)),
        ("log-euclidean", mean_logeuclid),
        ("bures-wasserstein", lambda x, **w: mean_wasserstein(x, tol=1e-13, maxiter=500, **w)),
        ("log-cholesky", mean_logchol),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-12])
@pytest.mark.skipif(not hasattr(np.ndarray, "mT"), reason="pyriemann needs NumPy 2")
def test_covariances_agree_with_pyriemann(metric, peer, scale):
    samples, weights = np.random.default_rng(0).normal(size=(12, 6, 15)), np.arange(1.0, 13)
    covariances = samples @ samples.mT / 15
    ours = SPD(6, metric=metric).frechet_mean(scale * covariances, weights)
    close(ours / scale, torch.from_numpy(peer(covariances, sample_weight=weights)), 1e-9)


def test_widely_spread_covariances():
    manifold = SPD(5)
    eye = torch.eye(5, dtype=F64).expand(20, 5, 5)
    points = manifold.exp(eye, 14 * manifold.random_tangent(eye))
    mean = manifold.frechet_mean(points).numpy()
    pull = 0
    for point in points.numpy():
        values, vectors = scipy.linalg.eigh(point, mean)
        pull = pull + mean @ vectors * np.log(values) @ vectors.T
    assert np.abs(pull).max() / 20 < 1e-6


@pytest.mark.parametrize("model", [PoincareBall, Lorentz])
def test_widely_spread_hyperbolic_points(model):
    manifold = model(3)
    origin = manifold.origin(8, dtype=F64)
    v = 12 * manifold.random_tangent(origin)
    centre = manifold.random_point(dtype=F64)
    points = manifold.mobius_add(centre, manifold.exp(origin[0], torch.cat([v, -v])))
    assert manifold.dist(manifold.frechet_mean(points), centre) < 1e-8


def test_rotations_about_one_axis_average_their_angles():
    def turns(angles):
        return torch.from_numpy(Rotation.from_rotvec(np.outer(angles, [0.6, 0, 0.8])).as_matrix())

    close(manopt.SpecialOrthogonal(3).frechet_mean(turns([0.1, 0.5, 2.1])), turns([0.9])[0], 1e-11)


def poses(headings, shifts):
    x = torch.zeros(*headings.shape, 3, 3, dtype=F64)
    x[..., 0, 0], x[..., 1, 1], x[..., 2, 2] = headings.cos(), headings.cos(), 1
    x[..., 1, 0], x[..., 0, 1], x[..., :2, 2] = headings.sin(), -headings.sin(), shifts
    return x


def test_distant_poses_average_their_headings(dtype):
    headings = torch.tensor([0, 0, 1.5], dtype=F64)
    points = poses(headings, torch.tensor([[-1e6, 0], [1e6, 0], [0, 0]]))
    mean = manopt.SpecialEuclidean(2).frechet_mean(points.to(dtype))
    close(mean, poses(headings.mean(), 0).to(dtype), 1e-6 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_units_origins_weights_and_neighbours_change_no_mean(seed, dtype):
    """Every mean here is an average in a chart; each variable has its own unit and origin."""
    torch.manual_seed(seed)
    eps, decades = torch.finfo(dtype).eps, 14 if dtype == torch.float32 else 140

    def units(*shape):
        return 10 ** (decades * (2 * torch.rand(3, *shape, dtype=F64) - 1))

    def data(*shape):
        return 2 * torch.rand(5, 3, *shape, dtype=F64) - 1

    def placed(a):
        return (a + torch.randn_like(a[0]) * 10 ** (12 * torch.rand_like(a[0]))) * units(2) ** 2

    def average(a):
        return torch.einsum("ib,ib...->b...", shares, a)

    def covariances(chart):
        root = scales[..., None] * (chart.tril(-1) + chart.diagonal(0, -2, -1).exp().diag_embed())
        return root @ root.mT

    def arcs(angles):
        return radius * torch.stack([angles.cos(), angles.sin(), 0 * angles], -1)

    shares = torch.rand(5, 3, dtype=F64)
    shares, radius, scales, sizes = shares / shares.sum(0), units()[0].item(), units(2), units(2)
    angles, shifts, logs, charts = data() + 9 * data()[0], placed(data(2)), data(2), data(2, 2)
    rest = {
        "arc": Sphere(3, radius=radius),
        "size": manopt.Positive(2),
        "cholesky": SPD(2, metric="log-cholesky"),
        "affine": SPD(2),
    }
    manifold = Product(
        (manopt.SpecialEuclidean(2), Euclidean(2), Product(rest, dict.fromkeys(rest, radius))),
        weights=units().tolist(),
    )

    def point(angles, shifts, logs, charts):
        rest = arcs(angles), sizes * logs.exp(), *map(covariances, (charts, logs.diag_embed()))
        keys = manifold.factors[2].factors
        return poses(angles, shifts), shifts, dict(zip(keys, rest, strict=True))

    shifts = shifts.clamp(-torch.finfo(dtype).max / 4, torch.finfo(dtype).max / 4)
    points = each(lambda a: a.to(dtype), point(angles, shifts, logs, charts))
    expected = point(*map(average, (angles, shifts, logs, charts)))
    mean = manifold.frechet_mean(points, shares * units() ** 2)
    alone = manifold.frechet_mean(each(lambda a: a[:, 1], points), shares[:, 1])
    extent, squares = shifts.abs().amax(0), scales[..., None] * scales[..., None, :]
    yardsticks = poses(0 * angles[0], extent), extent, radius, sizes, squares, squares
    yardsticks[0][..., :2], yardsticks[0][..., 2, :] = 1, 1
    for *results, truth, unit in zip(
        *map(leaves, (mean, alone, expected)), yardsticks, strict=True
    ):
        assert ((results[0] - truth) / unit).abs().max() < max(20 * eps, 1e-11)
        assert ((results[1] - truth) / unit)[1].abs().max() < max(20 * eps, 1e-11)


@pytest.mark.parametrize("scale", [1.7e308, 5e-324])
def test_weights_at_the_ends_of_their_range(scale):
    mean = Sphere(3).frechet_mean(torch.eye(3, dtype=F64), [scale] * 3)
    close(mean, torch.full((3,), 3**-0.5, dtype=F64))


def test_positive_numbers_at_the_ends_of_their_range():
    mean = manopt.Positive().frechet_mean([1e300, 1e-300], [1, 99])
    close(mean, torch.tensor(1e-294, dtype=F64), 0, 1e-12)


def test_a_subclass_with_an_exponential_of_its_own_still_converges():
    class Rough(manopt.Positive):
        def exp(self, x, v):
            return x + v

    close(Rough().frechet_mean([1.0, 100.0]), torch.tensor(10, dtype=F64), 1e-10)


def test_gradients_of_a_heading_ignore_distant_translations():
    headings = torch.tensor([0, 0, 1.5], dtype=F64, requires_grad=True)
    shifts = torch.tensor([[-1e15, 0], [1e15, 0], [0, 0]], dtype=F64)
    mean = manopt.SpecialEuclidean(2).frechet_mean(poses(headings, shifts), [1, 2, 5])
    (mean[1, 0].atan2(mean[0, 0]) + 1e15 * mean[0, 2]).backward()
    close(headings.grad, torch.tensor([1, 2, 5], dtype=F64) / 8, 1e-9)


@pytest.mark.parametrize("decades", [4, 6])
def test_covariances_in_mixed_units(decades):
    manifold = SPD(5, metric="bures-wasserstein")
    units = torch.logspace(-decades, decades, 5, dtype=F64)[torch.rand(6, 5).argsort()]
    points = SPD(5).random_point(8, 6, dtype=F64) * units[..., None] * units[..., None, :]
    mean = manifold.frechet_mean(points)
    logs = manifold.log(mean, points)
    assert (manifold.norm(mean, logs.mean(0)) < 2e-8 * manifold.norm(mean, logs).amax(0)).all()


def stationary_starts():
    """Points so symmetric that a search is apt to start or end where the gradient vanishes."""
    eye, turns = torch.eye(3, dtype=F64), torch.arange(3, dtype=F64) * math.tau / 3
    pair = torch.tensor([[1, 0, 0], *([math.cos(2.6), s * math.sin(2.6), 0] for s in (1, -1))])
    pair = Sphere(3).project(pair.to(F64))
    ring = torch.stack([0.6 * turns.cos(), 0.6 * turns.sin(), 0 * turns - 0.8], -1)
    spins = Rotation.from_rotvec([[0, 0, 0], [0, 0, 2.8], [0, 0, -2.8]]).as_matrix()
    # At angle 0 the sines cancel, and so do the angles, with the antipode's taken as π.
    angles = torch.tensor([0, math.pi, 0.5, -2], dtype=F64)
    ridge = torch.stack([angles.cos(), angles.sin().round(decimals=15)], -1)
    balance = np.linalg.solve([[math.sin(0.5), math.sin(-2)], [0.5, -2]], [0, -0.2 * math.pi])
    cases = {
        "saddle": (Sphere(3), pair, [2, 1, 1]),
        "maximum": (Sphere(3), torch.cat([eye[2:], ring]), [5, 2, 2, 2]),
        "one direction in 39": (Sphere(40), torch.nn.functional.pad(pair, (0, 37)), [2, 1, 1]),
        "one column": (manopt.Oblique(3, 9), torch.stack([pair, *[eye] * 8], -1), [2, 1, 1]),
        "small sphere": (Sphere(3, radius=1e-9), 1e-9 * pair, [2, 1, 1]),
        "octahedron": (Sphere(3), torch.cat([eye, -eye]), [1] * 6),
        "ridge": (Sphere(2), ridge, [4, 0.2, *balance.tolist()]),
        "subspaces": (manopt.Grassmann(3, 1), eye[..., None], [1, 1, 1]),
        "rotations": (manopt.SpecialOrthogonal(3), torch.from_numpy(spins), [2, 1, 1]),
    }
    return [pytest.param(*case, id=name) for name, case in cases.items()]


@pytest.mark.parametrize(("manifold", "points", "weights"), stationary_starts())
def test_no_neighbour_of_a_mean_costs_less(manifold, points, weights, dtype):
    def cost(x):
        return torch.tensor(weights, dtype=F64) @ manifold.dist(x, points[:, None]).square()

    points = manifold.project(points.to(F64))
    mean = manifold.project(manifold.frechet_mean(points.to(dtype), weights).to(F64))
    around = mean.expand(500, *mean.shape)
    v = manifold.random_tangent(around) * getattr(manifold, "radius", 1) / 100
    assert cost(manifold.exp(around, v)).min() > cost(mean) * (1 - 1e-9)


@pytest.mark.parametrize("tilt", [0, 1e-10, 1e-7])
def test_a_saddle_in_one_direction_of_one_mean_is_left(tilt):
    # Two sets of points on a great circle: one spread out, and one close together.
    angles = torch.tensor([[0, 0], [2.6, 0.3], [-2.6, -0.3]], dtype=F64)
    circle = torch.stack([angles.cos(), angles.sin(), 0 * angles + tilt], -1).movedim(1, 0)
    wide, near = Sphere(3).project(circle)
    points = torch.stack([torch.stack([a, *[near] * 30], -1) for a in (near, wide)], 1)
    mean = manopt.Oblique(3, 31).frechet_mean(points, [2, 1, 1])
    latitudes = torch.linspace(0, math.pi, 100_001, dtype=F64)
    costs = latitudes**2 + (latitudes.cos() * math.cos(2.6)).acos() ** 2
    close(mean[1, 0, 0], latitudes[costs.argmin()].cos(), 1e-4)
    close(mean[0, 0], torch.ones(31, dtype=F64))
    close(mean[1, 0, 1:], torch.ones(30, dtype=F64))


def test_a_saddle_with_no_iterations_left_is_an_error():
    points = Sphere(3).project([[1, 0, 0], [-0.8, 0.6, 0], [-0.8, -0.6, 0]])
    with pytest.raises(RuntimeError, match="saddle or maximum"):
        Sphere(3).frechet_mean(points, [2, 1, 1], max_iterations=0)


def test_lanczos_finds_a_weak_negative_eigenvalue():
    values = torch.rand(4, 60, dtype=F64)
    values[:, 0] = torch.tensor([-1, -1e-4, 1e-4, 0.5])
    start = torch.randn_like(values)
    least, v = least_eigenpair(lambda a: values * a, start, torch.linalg.vecdot, 60, 1e-6)
    close(least[:2], values[:2, 0], 0, 0.1)
    assert (least[2:] > 0).all()
    close((values * v * v).sum(-1), least)


def test_weights_broadcast_into_several_means():
    points = Sphere(3).project(torch.randn(4, 1, 3, dtype=F64) + 3)
    close(Sphere(3).frechet_mean(points, torch.eye(4)), points[:, 0])


@pytest.mark.parametrize(
    ("points", "options", "error", "message"),
    [
        (torch.eye(3)[0], {}, ValueError, "along its first axis"),
        (torch.eye(3)[:0], {}, ValueError, "one or more"),
        (torch.eye(3) * torch.tensor([1, 2, 1]), {}, ValueError, r"points\[1\] is not on"),
        (torch.eye(3), {"weights": [1, 2]}, ValueError, "weights must have shape"),
        (torch.eye(3), {"weights": [1, -1, 1]}, ValueError, "not negative"),
        (torch.eye(3), {"weights": [0, 0, 0]}, ValueError, "positive sum"),
        (torch.eye(3), {"weights": [1, 2, 3], "max_iterations": 1}, RuntimeError, "not converge"),
    ],
)
def test_errors_name_the_cause(points, options, error, message):
    with pytest.raises(error, match=message):
        Sphere(3).frechet_mean(points, **options)
