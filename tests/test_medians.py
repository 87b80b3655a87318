"""The geometric median, against closed forms, SciPy and its optimality condition."""

import math
import pickle

import pytest
import scipy.optimize
import torch
from support import F64, WITH_LOG, close, each, invariants, leaves, same, scaled

import manopt
from manopt import (
    SPD,
    Euclidean,
    Lorentz,
    PoincareBall,
    Positive,
    Product,
    SpecialOrthogonal,
    Sphere,
)

slow = pytest.mark.slow
PLANE = Euclidean(2)
TRIANGLE = torch.tensor([[0.0, 0], [4, 0], [1, 3]], dtype=F64)
catalogue = pytest.mark.parametrize("manifold", WITH_LOG, ids=repr)


def cloud(manifold, *batch, dtype=F64):
    centre = manifold.random_point(dtype=dtype)
    x = each(lambda a: a.expand(*batch, *a.shape), centre)
    x = manifold.retract(x, scaled(0.1, manifold.random_tangent(x)))
    return manifold.retract(x, scaled(0.03, manifold.random_tangent(x)))


def excess(manifold, x, points, weights):
    """By how much the pull of the other points exceeds the weight at `x`."""
    distances = manifold.dist(x, points)
    at = distances < 1e-13
    shares = (weights / distances).where(~at, 0)
    pull = each(
        lambda v: (shares.view(*shares.shape, *[1] * (v.ndim - shares.ndim)) * v).sum(0),
        manifold.log(x, points),
    )
    return ((manifold.norm(x, pull) - (weights * at).sum(0)) / weights.sum(0)).max()


def test_the_fermat_point(dtype, device):
    sides = (TRIANGLE.roll(1, 0) - TRIANGLE.roll(2, 0)).norm(dim=-1)
    cosines = (sides.square().sum() - 2 * sides**2) * sides / (2 * sides.prod())
    shares = sides / (cosines.acos() + math.pi / 3).sin()
    median = PLANE.geometric_median(TRIANGLE.to(device, dtype))
    close(median, (shares @ TRIANGLE / shares.sum()).to(device, dtype), 1e-11)


def test_a_median_on_a_data_point_is_that_point(dtype):
    points = torch.tensor([[0.1, 0.2], [5, 1], [-4, 1]], dtype=dtype, requires_grad=True)
    weights = torch.ones(3, dtype=dtype, requires_grad=True)
    median = PLANE.geometric_median(points, weights)
    same(median, points[0])
    median.sum().backward()
    assert points.grad.tolist() == [[1, 1], [0, 0], [0, 0]]
    assert not weights.grad.any()
    same(PLANE.geometric_median(points[[0, 1, 2, 1]]), points[1])
    same(PLANE.geometric_median(points, [0, 2, 1]), points[1])
    same(PLANE.geometric_median(points[:1]), points[0])


@pytest.mark.parametrize("gap", [1e-3, 1e-7, 1e-10])
def test_a_median_beside_a_data_point_takes_few_iterations(gap):
    """The others pull with 2 cos θ, which is the first point's weight at the height `gap`."""
    points = torch.tensor([[0.0, 0], [1, 1], [-1, 1]], dtype=F64)
    weights = [2 * (1 - gap) / math.hypot(1, 1 - gap), 1, 1]
    turn = SpecialOrthogonal(2).random_point(dtype=F64)
    median = PLANE.geometric_median(points @ turn + 1, weights, max_iterations=20)
    close((median - 1) @ turn.T, torch.tensor([0, gap], dtype=F64), 1e-11)


def test_a_start_on_a_data_point_that_is_not_optimal():
    points = torch.tensor([[0.0, 0], [1, 0.5], [1, -0.5], [1, 0], [-3, 0]], dtype=F64)
    weights = torch.tensor([0.1, 1, 1, 1, 1], dtype=F64)
    assert excess(PLANE, PLANE.geometric_median(points, weights), points, weights) < 1e-12


def test_points_on_a_line_have_their_weighted_median():
    values, weights = torch.randn(201, 7, dtype=F64), torch.rand(201, 7, dtype=F64)
    ordered, order = values.sort(0)
    below = (weights.gather(0, order).cumsum(0) < weights.sum(0) / 2).sum(0, keepdim=True)
    expected = ordered.gather(0, below)[0]
    same(Euclidean().geometric_median(values, weights), expected)
    line = torch.tensor([0.3, -0.7], dtype=F64)
    same(PLANE.geometric_median(values[..., None] * line, weights), expected[:, None] * line)


def test_a_tie_gives_the_midpoint_of_the_middle_two_and_its_gradient():
    values = (torch.randn(6, 20, dtype=F64) ** 3).requires_grad_()
    line = torch.tensor([0.3, -0.7], dtype=F64)
    expected = values.quantile(0.5, 0)
    arc = Sphere(3).exp(torch.eye(3, dtype=F64)[2], values[..., None] * torch.eye(3)[0] / 100)
    for median in (
        Euclidean().geometric_median(values),
        PLANE.geometric_median(values[..., None] * line + 1)[:, 0] / 0.3 - 1 / 0.3,
        100 * Sphere(3).geometric_median(arc)[:, 0].asin(),
    ):
        close(median, expected, 1e-10)
        slopes = (
            torch.autograd.grad(a.sum(), values, retain_graph=True) for a in (median, expected)
        )
        close(*(slope for (slope,) in slopes), 1e-10)
    assert Euclidean().geometric_median([1.0, 2, 4, 5, 90], [1, 2, 0, 2, 1]) == 3.5


@pytest.mark.parametrize("origin", [1e15, 1e30])
def test_a_far_origin_in_one_entry_hides_no_other(origin):
    far, expected = torch.full((3, 1), origin, dtype=F64), PLANE.geometric_median(TRIANGLE)
    points = torch.cat([TRIANGLE, far], -1)
    close(Euclidean(3).geometric_median(points)[:2], expected, 1e-11)
    close(
        Product((Positive(2), Euclidean(1))).geometric_median((TRIANGLE.exp(), far))[0].log(),
        expected,
        1e-11,
    )
    poses = torch.eye(4, dtype=F64).repeat(3, 1, 1)
    poses[:, :3, 3] = points
    close(manopt.SpecialEuclidean(3).geometric_median(poses)[:2, 3], expected, 1e-11)


def test_neighbouring_floats_are_told_apart():
    values = 1e15 + torch.tensor([0, 1, 2, 3, 9, -1e15, 50], dtype=F64)
    assert Euclidean().geometric_median(values) == 1e15 + 2


def test_a_product_does_not_separate_by_factor():
    points = torch.randn(7, 3, dtype=F64)
    product = Product({"a": Euclidean(), "b": PLANE}, weights={"a": 4, "b": 1})
    median = pickle.loads(pickle.dumps(product)).geometric_median(
        {"a": points[:, 0] / 2, "b": points[:, 1:]}
    )
    best = scipy.optimize.minimize(
        lambda x: (points - torch.tensor(x)).norm(dim=-1).sum().item(), [0, 0, 0], tol=1e-10
    )
    close(torch.cat([2 * median["a"][None], median["b"]]), torch.tensor(best.x), 1e-6)
    with pytest.raises(ValueError, match="as many points"):
        product.geometric_median({"a": points[:3, 0], "b": points[:, 1:]})


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(i, marks=slow) for i in range(2, 20))])
def test_shifts_scales_rotations_and_neighbours_change_no_median(seed):
    torch.manual_seed(seed)
    space, points = Euclidean(3), torch.randn(5, 30, 3, dtype=F64)
    weights, turn = torch.rand(5, 30, dtype=F64), SpecialOrthogonal(3).random_point(dtype=F64)
    scale, shift = 10 ** (200 * torch.rand(()).item() - 100), 1e4 * torch.randn(3, dtype=F64)
    median = space.geometric_median(points, weights)
    assert excess(space, median, points, weights) < 1e-11
    moved = space.geometric_median(scale * (points @ turn + shift), weights * scale)
    close((moved / scale - shift) @ turn.T, median, 1e-8)
    close(space.geometric_median(points[:, 3], weights[:, 3]), median[3])


def test_an_outlier_pulls_no_harder_for_being_far():
    near, far = (torch.cat([TRIANGLE, TRIANGLE[2:] * -size]) for size in (1e14, 1e200))
    close(
        PLANE.geometric_median(far, [2, 2, 2, 1]), PLANE.geometric_median(near, [2, 2, 2, 1]), 1e-10
    )


def test_a_saddle_and_a_ridge_are_left():
    angles = torch.arange(3, dtype=F64) * 2 * math.pi / 3
    ring = torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, 0.01)], -1)
    sphere, axes = Sphere(3), torch.eye(3, dtype=F64)
    poles = [torch.stack([axes[0], -axes[0], sign * axes[i]]) for i in (1, 2) for sign in (1, -1)]
    points = torch.stack([sphere.project(ring), *poles], 1)
    weights = torch.tensor([[1, 1, 1], *[[2, 1.5, 1]] * 4], dtype=F64).T
    median = sphere.geometric_median(points, weights)
    around = median.expand(100, 5, 3)
    around = sphere.exp(around, 1e-3 * sphere.random_tangent(around))
    costs = (weights * sphere.dist(torch.cat([median[None], around])[:, None], points)).sum(1)
    assert (costs[1:] > costs[0] - 1e-12).all()


def test_gradients_of_a_batch_with_a_median_on_a_data_point():
    weights = torch.tensor([[1, 5], [1.2, 1], [0.9, 1]], dtype=F64, requires_grad=True)
    inputs = TRIANGLE[:, None].clone().requires_grad_(), weights
    assert torch.autograd.gradcheck(PLANE.geometric_median, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("points", "options", "error", "message"),
    [
        (torch.eye(3)[0], {}, ValueError, "along its first axis"),
        (torch.eye(3) * torch.tensor([1, 2, 1]), {}, ValueError, r"points\[1\] is not on"),
        (torch.eye(3), {"weights": [1, -1, 1]}, ValueError, "not negative"),
        (torch.eye(3), {"tol": -1}, ValueError, "tol"),
        (torch.eye(3), {"weights": [4, 5, 6], "max_iterations": 1}, RuntimeError, "median on"),
    ],
)
def test_errors_name_the_cause(points, options, error, message):
    with pytest.raises(error, match=message):
        Sphere(3).geometric_median(points, **options)


@slow
@catalogue
def test_the_pulls_cancel_or_are_held(manifold, device):
    points = each(lambda a: a.to(device), cloud(manifold, 5, 4))
    weights = torch.rand(5, 4, dtype=F64, device=device)
    weights[2, 0], weights[1, 1] = 5, 0
    median = manifold.geometric_median(points, weights)
    assert manifold.contains(median).all()
    assert excess(manifold, median, points, weights) < 1e-9
    same(each(lambda a: a[0], median), each(lambda a: a[2, 0], points))
    single = each(lambda a: a.to(torch.complex64 if a.is_complex() else torch.float32), points)
    rough = manifold.geometric_median(single, weights)
    for a, b in zip(invariants(manifold, rough), invariants(manifold, median), strict=True):
        close(a, b.float(), 1e-4)


@slow
@catalogue
def test_one_and_two_points(manifold):
    points = cloud(manifold, 2)
    x, y = (each(lambda a, i=i: a[i], points) for i in range(2))
    same(manifold.geometric_median(points, [1, 1.01]), y)
    same(manifold.geometric_median(each(lambda a: a[[0, 0, 0]], points)), x)
    assert manifold.dist(manifold.geometric_median(points), manifold.geodesic(x, y, 0.5)) < 1e-10


@slow
@catalogue
def test_gradients_flow_to_points_and_weights(manifold):
    points = cloud(manifold, 5)
    # On a line the cloud repeats points, where the median has no derivative.
    near = manifold.retract(points, scaled(0.01, manifold.random_tangent(points)))
    points = manifold.geodesic(points, near, torch.rand(5, dtype=F64))

    def median(weights, *tensors):
        rest = iter(tensors)
        given = manifold.project(each(lambda _: next(rest), points))
        return torch.cat(invariants(manifold, manifold.geometric_median(given, weights)))

    inputs = [a.requires_grad_() for a in (1 + torch.rand(5, dtype=F64), *leaves(points))]
    assert torch.autograd.gradcheck(median, inputs, eps=1e-5, atol=1e-5, fast_mode=True)


@slow
@pytest.mark.parametrize(
    ("manifold", "spread"),
    [
        (Sphere(3), 3),
        (SpecialOrthogonal(3), 4),
        (SPD(3), 8),
        (Lorentz(2), 8),
        (PoincareBall(3), 8),
        (manopt.SpecialEuclidean(2), 4),
    ],
    ids=repr,
)
def test_widely_spread_points(manifold, spread):
    x = manifold.random_point(dtype=F64).expand(6, 100, *manifold.shape)
    lengths = spread * torch.rand(6, 100, *[1] * len(manifold.shape), dtype=F64)
    points = manifold.exp(x, lengths * manifold.random_tangent(x))
    weights = torch.rand(6, 100, dtype=F64)
    median = manifold.geometric_median(points, weights)
    distances = manifold.dist(median, points)
    assert (
        excess(
            manifold,
            median[distances.amin(0) > 1e-9],
            *(a[:, distances.amin(0) > 1e-9] for a in (points, weights)),
        )
        < 1e-8
    )


@slow
@pytest.mark.parametrize("width", [1e-2, 1e-5, 1e-9, 1e-13])
def test_nearly_collinear_and_nearly_repeated_points(width):
    noise, weights = torch.randn(6, 300, 2, dtype=F64), torch.ones(6, 300, dtype=F64)
    turn = SpecialOrthogonal(2).random_point(dtype=F64)
    thin = noise * torch.tensor([1, width], dtype=F64) @ turn
    for points in (thin, noise[[0, 0, 1, 1, 2, 3]] + width * noise):
        median = PLANE.geometric_median(points, weights, max_iterations=200)
        trials = torch.cat([points, median + 1e-5 * torch.randn(50, 300, 2, dtype=F64)])
        least = PLANE.dist(trials[:, None], points).sum(1).amin(0)
        assert (PLANE.dist(median, points).sum(0) <= least + 1e-11).all()
