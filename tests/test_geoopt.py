"""geoopt's manifolds and parameters, used through this library."""

import copy
import itertools

import geoopt
import pytest
import torch
from support import F64, close, same
from torch import nn

import manopt
from manopt.optim import RiemannianAdam, RiemannianSGD

CASES = {
    "sphere": (geoopt.Sphere, (4,), 3),
    "canonical": (geoopt.CanonicalStiefel, (5, 2), 7),
    "stiefel": (geoopt.EuclideanStiefel, (5, 2), 7),
    "exact stiefel": (geoopt.EuclideanStiefelExact, (5, 2), 7),
    "ball": (lambda: geoopt.PoincareBall(0.7), (3,), 3),
    "stereographic": (lambda: geoopt.Stereographic(0.5), (3,), 3),
    "lorentz": (geoopt.Lorentz, (4,), 3),
    "spd": (geoopt.SymmetricPositiveDefinite, (3, 3), 6),
    "birkhoff": (geoopt.BirkhoffPolytope, (3, 3), 4),
    "upper half": (geoopt.UpperHalf, (2, 2), 6),
    "bounded domain": (geoopt.BoundedDomain, (2, 2), 6),
    "scaled": (lambda: geoopt.Scaled(geoopt.Sphere(), 2.0), (4,), 3),
    "product": (
        lambda: geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(1), 2)),
        (5,),
        4,
    ),
}
every_case = pytest.mark.parametrize(("build", "shape", "dim"), CASES.values(), ids=CASES)


def start(manifold, shape, *batch):
    return manopt.from_geoopt(manifold, *shape).random_point(*batch, dtype=F64)


def run(optimizer, manifold, starts, grads, **options):
    weights = [geoopt.ManifoldParameter(x.clone(), manifold=manifold) for x in starts]
    stepping = optimizer(weights, lr=0.01, **options)
    for row in grads.clone():
        for weight, grad in zip(weights, row, strict=True):
            weight.grad = grad
        stepping.step()
    return torch.stack([weight.data for weight in weights])


@every_case
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (RiemannianAdam, geoopt.optim.RiemannianAdam, {}),
        (RiemannianSGD, geoopt.optim.RiemannianSGD, {}),
    ],
)
def test_changing_the_import_changes_nothing(build, shape, dim, ours, theirs, options):
    manifold = build().double()
    # geoopt's own Adam fails on a batch of Siegel points.
    starts = start(manifold, shape, 2, *([] if shape == (2, 2) else [3]))
    grads = torch.randn(5, *starts.shape, dtype=starts.dtype)
    expected = run(theirs, manifold, starts, grads, **options)
    close(
        run(ours, manifold, starts, grads, **options),
        expected,
        1e-5 if "Birk" in manifold.name else 1e-10,
    )


@every_case
def test_a_stepper_takes_a_geoopt_manifold_as_it_is(build, shape, dim):
    manifold = build().double()
    x, target = start(manifold, shape, 2)
    grad = x - target
    kept = grad.clone()
    manopt.Momentum(manifold).step(0.01, x, grad)
    same(grad, kept)
    y, _ = manopt.Adam(manifold).many_steps(0.02, 30, lambda x: x - target, x)
    assert (y - target).norm() < 0.95 * (x - target).norm()
    assert manifold.check_point_on_manifold(y, atol=1e-4)


@every_case
def test_the_adapter_knows_its_dimension_and_tangents(build, shape, dim):
    manifold = manopt.from_geoopt(build().double(), *shape)
    x = manifold.random_point(4, dtype=F64, generator=torch.Generator().manual_seed(1))
    same(manifold.random_point(4, dtype=F64, generator=torch.Generator().manual_seed(1)), x)
    assert manifold.dim == dim
    assert manifold.norm(x, manifold.random_tangent(x)).tolist() == pytest.approx([1] * 4)


def test_in_layers_groups_and_products():
    ball = geoopt.PoincareBall()
    table = copy.deepcopy(manopt.nn.constrain(nn.Embedding(5, 3, sparse=True), "weight", ball))
    free = nn.Parameter(torch.zeros(3))
    optimizer = RiemannianSGD(
        [{"params": table.parameters()}, {"params": [free], "manifold": ball}], 5.0
    )
    (table(torch.tensor([1, 2])).sum() + free.sum()).backward()
    optimizer.step()
    assert 0.9 < free.norm() < 1
    assert table.weight.norm(dim=1).max() < 1
    assert list(manopt.nn.check(table)) == ["weight"]
    product = manopt.Product((ball, manopt.Sphere(2)))
    (y, _), _ = manopt.GradientDescent(product).step(1.0, ([0, 0], [1, 0]), ([0.4, 0], [0, 0]))
    close(y, torch.tensor([-0.1, 0], dtype=F64), 1e-7)


def test_stabilize_removes_the_drift_of_geoopts_retraction():
    manifold = geoopt.CanonicalStiefel()
    starts = manopt.Stiefel(6, 3).random_point(2, dtype=F64) * (1 + 3e-12)
    grads = torch.randn(4, 2, 6, 3, dtype=F64)

    def drift(every):
        x = run(RiemannianAdam, manifold, starts, grads, stabilize=every)
        return (x.mT @ x - torch.eye(3)).abs().max()

    assert drift(4) < 1e-14 < 1e-12 < drift(5)


def test_stabilize_by_hand():
    weight = geoopt.ManifoldParameter(torch.tensor([1.0, 0]), manifold=geoopt.Sphere())
    optimizer = RiemannianAdam([weight])
    weight.data *= 2
    optimizer.stabilize()
    same(weight.data, torch.tensor([1.0, 0]))


def test_learned_curvature_is_trained_and_restored():
    def build():
        model = nn.Module()
        model.ball = geoopt.PoincareBall(learnable=True)
        model.points = geoopt.ManifoldParameter(torch.eye(2) / 2, manifold=model.ball)
        return model

    model = build()
    optimizer = RiemannianAdam(model, 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        model.ball.dist(*model.points).backward()
        optimizer.step()
    (restored := build()).load_state_dict(model.state_dict())
    assert restored.ball.c == model.ball.c < 0.95


def test_a_point_that_a_growing_curvature_left_near_the_rim_is_accepted():
    weight = geoopt.ManifoldParameter(torch.zeros(2), manifold=geoopt.PoincareBall())
    weight.data[0], weight.grad = 0.999, torch.ones(2)
    RiemannianSGD([weight]).step()
    assert weight.norm() < 0.997


def test_what_the_adapter_cannot_do_is_an_error():
    x = torch.eye(3, 2)
    with pytest.raises(NotImplementedError, match="exp is not implemented on geoopt.Canonical"):
        manopt.from_geoopt(geoopt.CanonicalStiefel()).exp(x, 0 * x)
    with pytest.raises(ValueError, match=r"from_geoopt\(manifold, \*shape\)"):
        manopt.from_geoopt(geoopt.Sphere()).random_point()
    with pytest.raises(ValueError, match="must have 2 sizes"):
        manopt.from_geoopt(geoopt.Stiefel(), 3)
    with pytest.raises(ValueError, match="not on geoopt.Sphere"):
        manopt.Adam(geoopt.Sphere()).step(0.1, 2 * x, x)
    with pytest.raises(TypeError, match="no config"):
        manopt.Adam(geoopt.Sphere()).to_config()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *itertools.product(["ball", "lorentz", "spd"], ["lbfgs", "trust-regions"]),
        pytest.param("spd", "particle-swarm", marks=pytest.mark.slow),
    ],
)
def test_minimize_finds_the_midpoint_under_a_metric_of_its_own(name, method):
    build, shape, _ = CASES[name]
    manifold = manopt.from_geoopt(build().double(), *shape)
    x, y = manifold.random_point(2, dtype=F64)
    middle = manifold.geodesic(x, y, 0.5)
    start = manifold.retract(middle, manifold.random_tangent(middle) / 2)
    result = manopt.minimize(
        lambda z: manifold.dist(z, x) ** 2 + manifold.dist(z, y) ** 2,
        manifold,
        start,
        method=method,
    )
    assert result.success
    close(result.x, middle, 1e-5)


def test_gradients_through_a_solve_on_the_canonical_metric():
    a = torch.randn(5, 2, dtype=F64, requires_grad=True)
    manifold = manopt.from_geoopt(geoopt.CanonicalStiefel(), 5, 2)
    x = manopt.minimize(lambda x: -(x * a).sum(), manifold, differentiable=True).x
    u, _, vh = torch.linalg.svd(a, full_matrices=False)
    close(*(torch.autograd.grad(q[0, 1], a) for q in (x, u @ vh)), 1e-7)


def test_a_solve_needs_no_start_but_refuses_a_learned_constraint():
    assert manopt.minimize(
        lambda x: (x - 0.1).square().sum(), manopt.from_geoopt(geoopt.PoincareBall(), 3)
    ).success
    with pytest.raises(ValueError, match="constraint is learned"):
        manopt.minimize(
            lambda x: x[0],
            geoopt.Lorentz(learnable=True),
            torch.tensor([1.0, 0]),
            differentiable=True,
        )


@pytest.mark.parametrize("case", ["upper half", "bounded domain", "stereographic"])
@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
def test_minimize_reaches_the_spaces_that_only_geoopt_has(case, method):
    build, shape, _ = CASES[case]
    manifold = manopt.from_geoopt(build().double(), *shape)
    x, target = manifold.random_point(2, dtype=F64)
    result = manopt.minimize(
        lambda z: (z - target).abs().square().sum(), manifold, x, method=method
    )
    assert result.success
    close(result.x, target, 1e-7)
