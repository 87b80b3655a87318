"""The two models of hyperbolic space, and a curvature that is learned."""

import copy
import io

import geoopt
import pytest
import torch
from support import F64, close, same
from torch import nn

import manopt
from manopt import Curvature, Lorentz, PoincareBall
from manopt.manifolds.hyperbolic._base import squared
from manopt.optim import RiemannianAdam, RiemannianSGD

both_models = pytest.mark.parametrize("model", [PoincareBall, Lorentz])
C = torch.tensor(0.7, dtype=F64)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (PoincareBall(4, 0.7), geoopt.PoincareBall(C.clone())),
        (Lorentz(4, 0.7), geoopt.Lorentz(1 / C)),
    ],
)
def test_agrees_with_geoopt(ours, theirs):
    x, y = ours.random_point(2, 6, dtype=F64)
    v, a = ours.random_tangent(x), torch.randn_like(x)
    close(ours.dist(x, y), theirs.dist(x, y), 1e-7)
    close(ours.exp(x, v), theirs.expmap(x, v), 1e-7)
    close(ours.log(x, y), theirs.logmap(x, y), 1e-7)
    close(ours.to_tangent(x, a), theirs.proju(x, a), 1e-7)
    close(ours.parallel_transport(x, y, v), theirs.transp(x, y, v), 1e-7)


def test_mobius_operations_agree_with_geoopt():
    ours, theirs = PoincareBall(4, 0.7), geoopt.PoincareBall(C.clone())
    (x, y), matrix = ours.random_point(2, 6, dtype=F64), torch.randn(3, 4, dtype=F64)
    close(ours.mobius_add(x, y), theirs.mobius_add(x, y), 1e-9)
    close(ours.mobius_matvec(matrix, x), theirs.mobius_matvec(matrix, x), 1e-9)


def test_the_maps_between_the_models_keep_everything():
    ball, sheet = PoincareBall(4, 0.7), Lorentz(4, 0.7)
    (x, y), matrix = ball.random_point(2, 6, dtype=F64), torch.randn(3, 4, dtype=F64)
    up_x, up_y = ball.to_lorentz(x), ball.to_lorentz(y)
    close(up_x[:, 1:].square().sum(-1) - up_x[:, 0] ** 2, torch.full((6,), -1 / 0.7, dtype=F64))
    close(sheet.to_ball(up_x), x)
    close(sheet.dist(up_x, up_y), ball.dist(x, y))
    close(sheet.to_ball(sheet.mobius_add(up_x, up_y)), ball.mobius_add(x, y))
    image = Lorentz(3, 0.7).to_ball(sheet.mobius_matvec(matrix, up_x))
    close(image, ball.mobius_matvec(matrix, x))
    close(sheet.origin(dtype=F64), ball.to_lorentz(ball.origin(dtype=F64)))


@both_models
@pytest.mark.parametrize("at_origin", [False, True])
def test_derivatives_reach_the_curvature_and_the_matrix(model, at_origin):
    def function(c, x, y, matrix):
        m = model(3, c)
        return m.dist(x, y), m.mobius_add(x, y), m.mobius_matvec(matrix, x), m.exp(x, m.log(x, y))

    x, y = model(3, 0.7).random_point(2, dtype=F64)
    x = model(3, 0.7).origin(dtype=F64) if at_origin else x
    inputs = [a.clone().requires_grad_() for a in (C, x, y, torch.randn(2, 3, dtype=F64))]
    assert torch.autograd.gradcheck(function, inputs)


def table(model, sparse=False, c=1.0):
    manifold = model(2, Curvature(c, dtype=F64))
    layer = nn.Embedding(6, manifold.shape[0], sparse=sparse, dtype=F64)
    layer.weight.data = manifold.random_point(6, dtype=F64)
    layer.manifold = manifold
    return manopt.nn.constrain(layer, "weight", manifold)


def stress(layer, wanted, rows=(0, 1, 2, 3, 4, 5)):
    x = layer(torch.tensor(rows))
    return (layer.manifold.dist(x[:, None], x) - wanted).square().sum()


@both_models
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_the_curvature_of_the_data_is_found_and_saved(model, sparse):
    truth = model(2, 2.0)
    centre = truth.origin(6, dtype=F64)
    points = truth.exp(centre, torch.rand(6, 1) * 3 * truth.random_tangent(centre))
    wanted, layer = truth.dist(points[:, None], points), table(model, sparse)
    layer.weight.data = points * 2**0.5
    optimizer = RiemannianAdam(layer, 0.03, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        optimizer.zero_grad()
        stress(layer, wanted).backward()
        optimizer.step()
        schedule.step()
    assert layer.weight_curvature().item() == pytest.approx(2, rel=0.02)
    assert layer.manifold.contains(layer.weight).all()

    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    for assign in (False, True):
        file.seek(0)
        fresh = table(model, sparse)
        fresh.load_state_dict(torch.load(file, weights_only=True), assign=assign)
        same(stress(fresh, wanted), stress(layer, wanted))


@both_models
def test_a_step_of_the_curvature_follows_the_true_gradient(model):
    layer = copy.deepcopy(table(model, sparse=True, c=0.5))
    log_c, rows = layer.weight_curvature.log_c, (1, 4, 2)
    groups = [{"params": [layer.weight], "lr": 0}, {"params": [log_c]}]
    optimizer, start = RiemannianSGD(groups, lr=1e-7), log_c.item()
    before = stress(layer, 1, rows)
    before.backward()
    given = log_c.grad.clone()
    optimizer.step()
    fall = (before - stress(layer, 1, rows)).item()
    assert fall == pytest.approx((log_c.item() - start) ** 2 / 1e-7, rel=1e-4)
    same(log_c.grad, given)


def test_a_curvature_that_would_strand_its_points_is_refused():
    layer = table(PoincareBall)
    stress(layer, 1).backward()
    with pytest.raises(ValueError, match="must have its parameter too"):
        RiemannianAdam([layer.weight]).step()
    layer.weight.requires_grad_(False)
    with pytest.raises(ValueError, match="must be frozen too"):
        RiemannianAdam(layer).step()
    with pytest.raises(ValueError, match=r"manopt\.Curvature"):
        manopt.nn.constrain(nn.Linear(2, 2), "weight", PoincareBall(2, nn.Parameter(C)))


def test_a_checkpoint_keeps_the_value_of_a_learned_curvature(tmp_path):
    manifold = PoincareBall(2, Curvature(0.3, dtype=F64))
    manopt.save(tmp_path / "run.pt", manopt.Adam(manifold), manifold.origin(), None)
    assert manopt.load(tmp_path / "run.pt")[0].manifold.c == pytest.approx(0.3, rel=1e-15)


@both_models
def test_a_step_out_of_range_names_the_limit(model):
    manifold = model(2)
    x, push = manifold.origin(), torch.ones(manifold.shape)
    with pytest.raises(manopt.NonFiniteError, match="within 15/√c"):
        manopt.Adam(manifold).step(1e7, x, push)


@both_models
def test_geodesics_between_distant_points(model, dtype):
    manifold, radius = model(3), 20 if dtype == F64 else 10
    origin = manifold.origin(2, 30, dtype=dtype)
    x, y = manifold.exp(origin, radius * manifold.random_tangent(origin))
    t = torch.tensor([0, 0.3, 0.5, 0.8, 1], dtype=dtype)[:, None]
    path, whole = manifold.geodesic(x, y, t), manifold.dist(x, y)
    close(manifold.dist(x, path), t * whole, 1e-5 if dtype == F64 else 1e-2)
    close(manifold.dist(path, y), (1 - t) * whole, 1e-5 if dtype == F64 else 1e-2)


@both_models
def test_minimize_succeeds_far_from_the_origin(model, dtype):
    manifold = model(3)
    origin = manifold.origin(4, dtype=dtype)
    centres = manifold.exp(origin, (18 if dtype == F64 else 6) * manifold.random_tangent(origin))
    points = manifold.mobius_add(centres, manifold.random_point(6, 4, dtype=dtype))
    result = manopt.minimize(
        lambda z: manifold.dist(z, points).square().sum(0), manifold, points[0]
    )
    assert result.success.all()
    assert manifold.dist(result.x, manifold.frechet_mean(points)).max() < (
        1e-5 if dtype == F64 else 1e-2
    )


@both_models
def test_the_mean_follows_the_curvature(model):
    points = model(2, 0.7).random_point(4, dtype=F64)

    def mean(c):
        return model(2, c).frechet_mean(model(2, c).project(points).detach())

    assert torch.autograd.gradcheck(mean, C.clone().requires_grad_())


def test_half_precision_does_not_round_a_point_out_of_the_ball_in_silence():
    ball, outside = PoincareBall(2), torch.tensor([2.0, 0]).bfloat16()
    with pytest.raises(ValueError, match="once rounded"):
        ball.project(outside)
    with pytest.raises(ValueError, match="once rounded"):
        manopt.nn.constrain(nn.Embedding.from_pretrained(outside[None] / 2), "weight", ball)
    with pytest.raises(manopt.NonFiniteError) as caught:
        manopt.GradientDescent(ball).many_steps(1, 500, lambda x: -1e3 * outside, 0.25 * outside)
    assert ball.contains(caught.value.x)


def test_every_layer_that_shares_a_curvature_must_move_with_it():
    layer = table(Lorentz)
    other = manopt.nn.constrain(nn.Embedding(2, 3, dtype=F64), "weight", layer.manifold)
    stress(layer, 1).backward()
    with pytest.raises(ValueError, match="shares a learned Curvature"):
        RiemannianAdam(layer).step()
    RiemannianAdam(nn.ModuleList([layer, other]), 0.1).step()
    assert layer.manifold.contains(other.weight).all()


def test_a_refused_step_leaves_a_weight_off_its_manifold_as_it_is():
    layer = table(Lorentz)
    start = layer.weight.data.normal_().clone()
    stress(layer, 1).backward()
    with pytest.raises(ValueError, match="is not on Lorentz"):
        RiemannianAdam(layer).step()
    same(layer.weight.data, start)


@both_models
def test_the_squared_distance_is_right_to_second_order_where_points_meet(model, either_path):
    manifold = model(2, 0.7)
    points = manifold.random_point(3, dtype=F64)

    def cost(square):
        return lambda x: (square(x[:, None], points) @ points[:, 0]).sin().sum()

    def smooth(x, y):
        v = manifold.log(x, y)
        return manifold.inner(x, v, v)

    hessian = torch.autograd.functional.hessian
    got = hessian(cost(lambda x, y: manifold.dist(x, y) ** 2), points)
    close(got, hessian(cost(smooth), points), 1e-10)
    twice = torch.func.jacrev(torch.func.jacrev(cost(lambda x, y: manifold.dist(x, y) ** 2)))
    close(twice(points), got, 1e-10)
    x = points.clone().requires_grad_()
    for power in (1, 1.5):
        total = (manifold.dist(x, points) ** power).sum()
        assert not torch.autograd.grad(total, x, create_graph=True)[0].any()


def test_second_derivatives_at_the_origin_in_single_precision():
    hessian = torch.autograd.functional.hessian(lambda a: squared(a).sum(), torch.zeros(2))
    same(hessian, 2 * torch.eye(2))
    time = torch.func.hessian(lambda a: Lorentz(2, 4.0).project(a)[0])(torch.zeros(3))
    close(time, torch.tensor([0.0, 2, 2]).diag(), 1e-6)


def test_exp_of_long_features_names_their_length_and_the_cure():
    ball, features = PoincareBall(128), torch.randn(4, 128)
    longest = f"{2 * features.norm(dim=1).max():.3g}"
    with pytest.raises(ValueError, match=f"v of length {longest}, .*float64.*ToHyperbolic"):
        ball.exp(ball.origin(), v=features)
    assert ball._unchecked.exp(ball.origin(), features).isnan().all()  # A search backs off.
    with pytest.raises(ValueError, match="met a point that is off the manifold"):
        ball.exp(features, 0 * features)
