"""The Fréchet mean, against closed forms, pyriemann, SciPy and finite differences."""

import numpy as np
import pytest
import scipy.linalg
import torch
from pyriemann.geometry.mean import mean_logchol, mean_logeuclid, mean_riemann, mean_wasserstein
from scipy.spatial.transform import Rotation
from support import F64, WITH_LOG, close, each, invariants, leaves, over, parts, scaled

import manopt
from manopt import SPD, Lorentz, PoincareBall, Sphere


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
        pull = (leaf._spread(weights) * logs).sum(0)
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
