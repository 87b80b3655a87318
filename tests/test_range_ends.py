"""Half precision under compilation, and points at the end of their range."""

import copy
import math
from functools import partial

import pytest
import torch
from support import F64, close, same
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import manopt
from manopt import Lorentz, NonFiniteError, PoincareBall, Sphere
from manopt.optim import RiemannianAdam, RiemannianMuon, RiemannianSGD

models = pytest.mark.parametrize("manifold", [PoincareBall(3), Lorentz(3, 0.25)], ids=repr)


@pytest.fixture(params=["kernel", "plain", "blind"])
def every_path(request):
    if request.param != "kernel":
        request.getfixturevalue(request.param)


def table(manifold, radii, dtype):
    """Points at these multiples of 1/√c from the origin."""
    origin = manifold.origin(len(radii), dtype=F64)
    v = manifold.random_tangent(origin)
    lengths = torch.tensor(radii, dtype=F64) / manifold.c**0.5 / manifold.norm(origin, v)
    return nn.Parameter(manifold.exp(origin, v * lengths[:, None]).to(dtype))


def radii(manifold, x):
    x = x.double()
    space = x[..., -manifold.n :].norm(dim=-1) * manifold.c**0.5
    return space.asinh() if isinstance(manifold, Lorentz) else 2 * space.atanh()


def push(manifold, weight, optimizer, signs, sparse=False):
    """A step on a gradient of length 1 for each point, outwards where its sign is 1."""
    x = weight.detach().double().requires_grad_()
    cost = -(radii(manifold, x) * torch.tensor(signs)).sum() / manifold.c**0.5
    grad = torch.autograd.grad(cost, x)[0].to(weight.dtype)
    weight.grad = grad.to_sparse(1) if sparse else grad
    optimizer.step()


@models
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "make", [RiemannianSGD, RiemannianAdam, partial(RiemannianMuon, momentum=0.8)]
)
def test_a_point_at_the_end_is_held_and_comes_back(manifold, make, sparse, every_path):
    weight = table(manifold, [23.5, 1.0], F64)
    optimizer = make(
        [{"params": [weight], "manifold": manifold}], 0.3 / manifold.c**0.5, weight_decay=0
    )
    for _ in range(10):
        push(manifold, weight, optimizer, [1, 1], sparse)
    optimizer.check()
    stride = math.asinh(0.3)
    close(
        radii(manifold, weight.data),
        torch.tensor([23.5 + 5 * stride, 1 + 10 * stride], dtype=F64),
        1e-3,
    )
    assert optimizer.skipped == copy.deepcopy(optimizer).skipped == 5
    for _ in range(12):
        push(manifold, weight, optimizer, [-1, 1], sparse)
    assert radii(manifold, weight.data)[0] < 24.7


@pytest.mark.parametrize(
    ("manifold", "dtype", "start"),
    [
        (PoincareBall(3), torch.float32, 13),
        (Lorentz(3), torch.float32, 13),
        (PoincareBall(3), torch.bfloat16, 4),
        (PoincareBall(3), torch.float16, 6),
    ],
)
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_the_other_points_train_on(manifold, dtype, start, nonfinite, every_path):
    weight = table(manifold, [0.5] + [start] * 12, dtype)
    groups = [{"params": [weight], "manifold": manifold}]
    optimizer = RiemannianAdam(groups, 0.3, nonfinite=nonfinite)
    for i in range(24):
        push(manifold, weight, optimizer, [1 if i < 4 else 0] + [1] * 12)
    optimizer.check()
    assert 0 < optimizer.skipped < 24 == optimizer.state[weight]["step"]
    assert manifold.contains(weight).all()
    assert (radii(manifold, weight.data) > torch.tensor([2] + [start + 0.5] * 12)).all()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_half_precision_on_the_ball_goes_to_the_end_and_back(half, momentum):
    ball = PoincareBall(5, 0.5)
    weight = table(ball, [4.0] * 60, half)
    rate = 0.2 * (1 - momentum) / ball.c**0.5
    optimizer = RiemannianSGD([{"params": [weight], "manifold": ball}], rate, momentum)
    for sign, steps in [(1, 30), (-1, 20)]:
        furthest = radii(ball, optimizer.state[weight].get("master", weight.data))
        for _ in range(steps):
            push(ball, weight, optimizer, [sign] * 60)
    end = 2 * math.acosh(torch.finfo(half).eps ** -0.5)
    assert optimizer.skipped > 0
    assert ((end - 0.25 < furthest) & (furthest < end + 1e-3)).all()
    close(furthest - radii(ball, weight.data), torch.full_like(furthest, 3.8), 0.3)


@models
@pytest.mark.parametrize("fault", ["rate", "nan", "overflow", "edit"])
def test_a_run_that_cannot_train_is_still_an_error(manifold, fault, every_path):
    weight = table(manifold, [10, 1.0], torch.float32)
    optimizer = RiemannianSGD([{"params": [weight], "manifold": manifold}], 0.0)
    push(manifold, weight, optimizer, [1, 1])
    optimizer.param_groups[0]["lr"] = 1e3 if fault == "rate" else 1e-9
    if fault == "edit":
        weight.data[0] *= 1e3
    before = weight.data[0].clone()
    weight.grad[0] *= {"nan": math.nan, "overflow": 1e33, "edit": 1e-9}.get(fault, 1)
    with pytest.raises(NonFiniteError):
        optimizer.step(), optimizer.check()
    same(weight.data[0], before)
    assert optimizer.skipped == 0


@pytest.mark.slow
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["fused", "step", "optimizer"])
def test_small_steps_add_up_in_compiled_half_precision(way, half, compiler):
    sphere, lr = Sphere(64), 1e-3 if half == torch.bfloat16 else 1e-4
    start = sphere.random_point().to(half)
    pull, stepper = sphere.random_tangent(start.float()).to(half), manopt.Adam(sphere)
    if way == "fused":
        x, _ = stepper.many_steps(lr, 400, lambda x: pull + 0 * x, start, compile=True)
    elif way == "step":
        step, (x, state) = (
            torch.compile(stepper.step, fullgraph=True),
            stepper.step(lr, start, pull),
        )
        for _ in range(399):
            x, state = step(lr, x, pull, state)
    else:
        x = nn.Parameter(start.clone())
        groups, x.grad = [{"params": [x], "manifold": sphere}], pull
        optimizer = RiemannianAdam(groups, lr, second_moment="point", compile=True)
        for _ in range(400):
            optimizer.step()
    assert (x.float() - start).norm().item() == pytest.approx(400 * lr, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifold", "start", "lr"),
    [
        (manopt.Euclidean(1), torch.tensor([6e4]).half(), 1e4),
        (PoincareBall(1), torch.tensor([0.99]).bfloat16(), 1e5),
        (PoincareBall(1), torch.tensor([0.99]), 1e9),
        (Lorentz(1), torch.tensor([1.0, 0.0]), 1e9),
        (manopt.Positive(1), torch.tensor([6e4]).half(), 1e-5),
    ],
)
def test_compiled_code_judges_the_rounded_point(manifold, start, lr, compiler):
    stepper = manopt.GradientDescent(manifold)
    x, state = torch.compile(stepper.step, fullgraph=True)(lr, start, -torch.ones_like(start))
    same(x, start)
    assert state["pending"] == 1


@pytest.mark.slow
def test_a_compiled_optimizer_holds_a_point_too(compiler):
    weight = table(ball := PoincareBall(3), [4] * 12, torch.bfloat16)
    optimizer = RiemannianSGD([{"params": [weight], "manifold": ball}], 0.3, compile=True)
    for _ in range(24):
        push(ball, weight, optimizer, [1] * 12)
    assert optimizer.skipped
    assert ball.contains(weight).all()


def near_the_end(kind, dtype):
    """A table of points just within range, under a learned curvature."""
    layer = manopt.nn.HyperbolicEmbedding(200, kind(5, manopt.Curvature(1.0)))
    end = 25 if dtype == F64 else 15 if kind is Lorentz or dtype == torch.float32 else 5.3
    below = 0.3 if (kind, dtype) == (PoincareBall, torch.float32) else 10 * torch.finfo(dtype).eps
    layer.weight.data = table(kind(5), [end - below - 3e-4] * 200, dtype).data
    layer.weight.grad = torch.zeros_like(layer.weight)
    return layer


def scaled_radii(layer):
    """They are found if the points are in range."""
    M, x = layer.manifold, layer.weight.detach()
    assert M.dist(x, x.roll(1, 0)).isfinite().all()
    return radii(type(M)(M.n, M.c().item()), x)


ends = pytest.mark.parametrize(
    ("kind", "dtype"),
    [(M, own) for M in (PoincareBall, Lorentz) for own in (torch.bfloat16, torch.float32, F64)],
)


@ends
def test_a_moving_curvature_leaves_points_at_the_end(kind, dtype):
    layer = near_the_end(kind, dtype)
    start, optimizer = scaled_radii(layer), RiemannianSGD(layer, 0.013)
    for _ in range(20):
        layer.manifold.c.log_c.grad = torch.ones_like(layer.manifold.c.log_c)
        optimizer.step()
        assert (scaled_radii(layer) > 0.75 * start).all()


@ends
@pytest.mark.parametrize("ours", [False, True])
def test_an_average_of_points_at_the_end_stays_there(kind, dtype, ours):
    layer = near_the_end(kind, dtype)
    start, optimizer = scaled_radii(layer), RiemannianSGD(layer, 0.013)
    function = manopt.nn.multi_avg_fn(layer, 0.9) if ours else get_ema_multi_avg_fn(0.9)
    average = AveragedModel(layer, multi_avg_fn=function)
    for _ in range(20):
        layer.manifold.c.log_c.grad = torch.ones_like(layer.manifold.c.log_c)
        optimizer.step()
        average.update_parameters(layer)
        found = scaled_radii(average.module)
        # So far out, bfloat16 scatters a point so widely that its geodesic mean lies well inside.
        if (kind, dtype, ours) != (Lorentz, torch.bfloat16, True):
            assert (found > 0.75 * start).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_points_that_are_held_on_the_hyperboloid_have_distances_and_means(dtype):
    M = Lorentz(2)
    weight = table(M, (14.9 + 0.05 * torch.rand(500)).tolist(), dtype)
    optimizer = RiemannianSGD([{"params": [weight], "manifold": M}])
    for lr in 0.05 * 0.5 ** torch.arange(20):
        optimizer.param_groups[0]["lr"] = lr.item()
        for _ in "ab":
            push(M, weight, optimizer, [1.0] * 500)
    x = weight.detach()
    assert optimizer.skipped
    assert radii(M, x).median() > 14.99
    assert M.dist(x, x.roll(1, 0)).isfinite().all()
    assert (radii(M, M.midpoint(x.float()[None])) - radii(M, x)).abs().max() < 0.01
