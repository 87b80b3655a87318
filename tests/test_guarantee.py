"""What an optimizer does with a point that cannot step, and with state that is tampered with."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rules import InPlace
from support import F64, close, same
from torch import nn

import manopt
from manopt import NonFiniteError, PoincareBall, Sphere, Stiefel
from manopt.optim import RiemannianAdam, RiemannianOptimizer, RiemannianRMSprop, RiemannianSGD

MAKERS = [
    RiemannianAdam,
    lambda *a, **k: RiemannianRMSprop(*a, momentum=0.5, second_moment="point", **k),
    lambda params, lr, **k: RiemannianOptimizer(params, InPlace, lr, **k),
]
SPACES = [Sphere(3), Stiefel(3, 2), manopt.SpecialOrthogonal(3), PoincareBall(3), manopt.SPD(2)]


def failing_step(optimizer, name=""):
    with pytest.raises(NonFiniteError, match=f"(?s){name}.*was held|earlier step"):
        (optimizer.step(), optimizer.check())


def one_point_is_held(make, manifold, count, where, sparse):
    xs = [manifold.random_point(3) for _ in range(count)] + [torch.randn(2)]
    grads, runs = [[torch.randn_like(x) for x in xs] for _ in range(2)], []
    which, row = where % count, where % 3
    for overflowing in (True, False):
        weights = [nn.Parameter(x.clone()) for x in xs]
        named = [(f"w{i}", weight) for i, weight in enumerate(weights)]
        groups = [{"params": named[:-1], "manifold": manifold}, {"params": named[-1:]}]
        optimizer = make(groups, 0.05)
        for step in (0, 1):
            before = copy.deepcopy({**optimizer.state[weights[which]], "x": weights[which].data})
            for weight, grad in zip(weights, copy.deepcopy(grads[step]), strict=True):
                if overflowing and step and weight is weights[which]:
                    grad[row] *= 1e30
                weight.grad = grad.to_sparse(1) if sparse else grad
            failing_step(optimizer, f"w{which}") if overflowing and step else optimizer.step()
        runs.append([{**optimizer.state[weight], "x": weight.data} for weight in weights])
    for name, value in runs[1][which].items():
        if value.ndim > 1:
            value[row] = before[name][row]
    close(*runs, 1e-6)


CASES = [st.sampled_from(MAKERS), st.sampled_from(SPACES), st.integers(1, 3), st.integers(0, 8)]


@given(*CASES, st.booleans())
def test_a_point_that_overflows_is_held_and_all_else_steps(make, manifold, count, where, sparse):
    one_point_is_held(make, manifold, count, where, sparse)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("manifold", SPACES, ids=repr)
def test_the_same_on_an_accelerator(make, manifold, blind):
    one_point_is_held(make, manifold, 2, 1, False)


def test_one_row_of_many_overflows_with_skip(either_path):
    x = Sphere(2).random_point(600_000)
    weight = nn.Parameter(x.clone())
    weight.grad = x.flip(1) * torch.tensor([1e-30, -1e-30])
    weight.grad[550_000] *= 1e30
    weight.grad[550_000] *= 1e15
    group = {"params": [weight], "manifold": Sphere(2)}
    optimizer = RiemannianSGD([group], 1e29, nonfinite="skip")
    with pytest.warns(UserWarning, match="was held"):
        (optimizer.step(), optimizer.check())
    assert (weight == x).all(1).nonzero().tolist() == [[550_000]]
    assert optimizer.skipped == optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_hyperbolic_row_at_the_rim_freezes_nothing_else_and_comes_back(kind, either_path):
    ball = PoincareBall(2)
    weight = nn.Parameter(torch.tensor([[0.6, 0.5], [0.0, 0.1]], dtype=kind))
    bias = nn.Parameter(torch.zeros(1))
    groups = [{"params": [weight], "manifold": ball}, {"params": [bias]}]
    optimizer = RiemannianAdam(groups, 0.1, betas=(0, 0), eps=1e-20)

    def push(steps, sign):
        for i in range(steps):
            weight.grad = -weight.data * torch.tensor([[sign], [(-1) ** i]], dtype=kind)
            bias.grad = torch.ones(1)
            optimizer.step()
            optimizer.check()
            assert ball.contains(weight).all()

    push(170, 1)
    assert optimizer.skipped > 10
    assert bias.item() == pytest.approx(-17, rel=1e-4)
    outermost = weight[0].double().norm()
    push(30, -1)
    assert weight[0].double().norm() < outermost


def test_a_weight_that_is_one_point_is_held_with_its_count(either_path):
    weights = [nn.Parameter(torch.eye(3)[0].clone()) for _ in range(2)]
    optimizer = RiemannianAdam([{"params": weights, "manifold": Sphere(3)}])
    weights[0].grad, weights[1].grad = torch.ones(3), torch.full((3,), 1e30)
    failing_step(optimizer, "parameter 1")
    assert [optimizer.state[weight]["step"] for weight in weights] == [1, 0]


@pytest.mark.parametrize(
    ("make", "start", "grad"),
    [
        (lambda w: RiemannianAdam(w, 0.5), torch.ones(2), [1e30, 1]),
        (lambda w: RiemannianAdam(w, 0.5, eps=0), torch.ones(2), [0, 1]),
        (lambda w: RiemannianAdam(w, 0.5, weight_decay=1e-4), torch.tensor([-3e38, 1]), [0, 1]),
        (lambda w: RiemannianSGD(w, 1e29), torch.ones(2), [1e15, 5e-30]),
        (lambda w: RiemannianSGD(w, 0.5), torch.tensor([65504, 1]).half(), [-100, 1]),
    ],
)
def test_an_unconstrained_entry_is_held_too(make, start, grad):
    weight = nn.Parameter(start.clone())
    weight.grad = torch.tensor(grad).to(weight)
    failing_step(optimizer := make([weight]))
    close(weight.data, torch.tensor([start[0], 0.5]).to(weight), 1e-5)
    assert all(a.isfinite().all() for a in optimizer.state[weight].values())


def test_a_stepper_takes_all_of_a_step_or_none(either_path):
    stepper, x = manopt.Adam(Sphere(3), nonfinite="skip"), Sphere(3).random_point(2)
    y, state = stepper.step(0.1, x, torch.tensor([[1.0, 2, 3], [1e30, 0, 0]]))
    same((y, state["first_moment"]), (x, 0 * x))
    assert (state["step"], state["skipped"]) == (0, 1)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_the_step_after_an_error_under_a_scaler_is_normal(unscale_first):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scaler = RiemannianSGD([weight], 1e30), torch.amp.GradScaler("cpu", 1024.0)
    for slope in (1e10, 1e-30):
        optimizer.zero_grad()
        scaler.scale(slope * weight.sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        if slope > 1:
            with pytest.raises(NonFiniteError):
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
        scaler.update()
    assert weight.item() == pytest.approx(-1)


def test_state_whose_memory_is_replaced_is_still_the_one_that_steps():
    def run(replacing):
        torch.manual_seed(0)
        weights = [nn.Parameter(Sphere(3).random_point()) for _ in range(2)]
        optimizer = RiemannianAdam([{"params": weights, "manifold": Sphere(3)}])
        for i in range(10):
            for weight in weights:
                weight.grad = torch.randn(3)
            optimizer.step()
            for state in optimizer.state.values() if replacing and i == 1 else ():
                for value in state.values():
                    value.data = value.data.clone()
        return optimizer.state_dict()["state"]

    same(state := run(True), run(False))
    assert state[0]["step"] == 10


def stepped_on(manifold, x, rule=manopt.Adam):
    weight = nn.Parameter(x.clone())
    weight.grad = torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()
    return weight, RiemannianOptimizer([{"params": [weight], "manifold": manifold}], rule, 0.1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Stiefel(4, 2), manopt.Grassmann(4, 2)),
        (Sphere(3), PoincareBall(3)),
        (manopt.SPD(2), manopt.SPD(2, metric="log-cholesky")),
        (Stiefel(3, 3), Stiefel(3, 3, metric="canonical")),
    ],
    ids=repr,
)
def test_state_from_another_manifold_is_refused(first, second, tmp_path, either_path):
    x, y = first.random_point(), second.random_point()
    state = manopt.Adam(first).step(0.1, x, x.cos())[1]
    with pytest.raises(ValueError, match="another manifold"):
        manopt.Adam(second).step(0.1, y, y, state)
    with pytest.raises(ValueError, match="another manifold"):
        manopt.save(tmp_path / "run.pt", manopt.Adam(second), y, state)
    (_, old), (weight, new) = stepped_on(first, x), stepped_on(second, y)
    old.step()
    torch.save(old.state_dict(), tmp_path / "state.pt")
    new.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    with pytest.raises(ValueError, match="belongs to another manifold"):
        new.step()
    same(weight.data, y)


def test_state_passes_between_options_that_keep_its_meaning():
    x = Stiefel(4, 2).random_point(dtype=F64)
    x, state = manopt.Momentum(Stiefel(4, 2)).step(0.1, x, x.cos())
    y, _ = manopt.Momentum(Stiefel(4, 2, retraction="qr")).step(0.1, x, 0 * x, state)
    close(y, Stiefel(4, 2, retraction="qr").retract(x, -0.09 * state["velocity"]))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("step", -1, "not negative"), ("step", 0.5, "whole number"), ("exp_avg", math.nan, "NaN")],
)
def test_an_optimizer_refuses_state_that_it_could_not_go_on_from(key, value, message):
    weight = nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), RiemannianAdam([weight])
    optimizer.step()
    kept, spoiled = copy.deepcopy(optimizer.state[weight]), copy.deepcopy(optimizer.state_dict())
    spoiled["state"][0][key].fill_(value)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(spoiled)
    same(optimizer.state[weight], kept)


@pytest.mark.parametrize(
    ("manifold", "factor"), [(manopt.SpecialOrthogonal(3), -1), (Sphere(3), 2)], ids=repr
)
def test_a_point_that_left_its_manifold_between_steps_is_refused(manifold, factor, either_path):
    stepper = manopt.Adam(manifold)
    x, state = stepper.step(0.1, x := manifold.random_point(), x.cos())
    with pytest.raises((ValueError, NonFiniteError), match="is not on|moved off the manifold"):
        stepper.check(*stepper.step(0.1, factor * x, x, state))


def test_a_point_in_lazily_negated_memory(tmp_path):
    x = Stiefel(4, 2).random_point(dtype=F64)
    view = torch.complex(x, -x).conj().imag
    assert view.is_neg()
    stepper = manopt.Adam(Stiefel(4, 2))
    close(stepper.step(0.1, view, view.cos()), stepper.step(0.1, x, x.cos()))
    manopt.save(tmp_path / "run.pt", stepper, view, None)
    same(manopt.load(tmp_path / "run.pt")[1], x)
    assert Sphere(4, subspace=view) == Sphere(4, subspace=x)
    assert manopt.minimize(lambda y: -(y * x).sum(), Stiefel(4, 2), view).success


@pytest.mark.parametrize("factor", [-1, 1.05])
def test_a_weight_edited_between_steps_comes_back_or_is_refused(factor, either_path):
    manifold = manopt.SpecialOrthogonal(3)
    weight, optimizer = stepped_on(manifold, manifold.random_point())
    optimizer.step()
    with torch.no_grad():
        weight.mul_(factor)
    if factor < 0:
        failing_step(optimizer, "edited")
    else:
        (optimizer.step(), optimizer.check())
        assert manifold.contains(weight)


def test_a_point_that_is_only_perturbed_between_steps_comes_back(either_path):
    stepper, x = manopt.Adam(Stiefel(4, 2)), Stiefel(4, 2).random_point(dtype=torch.bfloat16)
    x, state = stepper.step(0.1, x, x.cos())
    x, state = stepper.step(0.1, x.float() + 0.01, x.float(), state)
    stepper.check(x, state)
    assert stepper.manifold.contains(x)
    assert set(state) == {"step", "skipped", "geometry", "pending", "first_moment", "second_moment"}


@pytest.mark.parametrize("make", MAKERS)
def test_a_mask_of_minus_infinity_stays(make, either_path):
    weight = nn.Parameter(torch.tensor([-math.inf, 1]).half())
    weight.grad, optimizer = torch.tensor([0.0, 1]).half(), make([weight], 0.1)
    (optimizer.step(), optimizer.check())
    assert weight[0] == -math.inf
    assert weight[1] < 1


def test_a_lazily_conjugated_weight():
    manifold = manopt.Unitary(2)
    x = manifold.random_point(dtype=F64).mH
    weight = nn.Parameter(x.conj().clone().conj())
    weight.grad = x.cos()
    assert weight.is_conj()
    RiemannianAdam([{"params": [weight], "manifold": manifold}], 0.1).step()
    close(weight.data, manopt.Adam(manifold, second_moment="element").step(0.1, x, x.cos())[0])


def test_what_a_user_adds_to_an_optimizer_is_left_alone():
    class Counting(RiemannianAdam):
        def step(self):
            self._steps, self._failures, self._registry, self._scaler = 1, 2, 3, 4
            super().step()

    weight = nn.Parameter(torch.zeros(1))
    weight.grad, optimizer = torch.ones(1), Counting([weight], 0.5, decoupled_weight_decay=None)
    optimizer.step()
    optimizer.state["count"], optimizer.state[weight]["best"] = 3, torch.tensor(math.inf)
    assert type(optimizer.state_dict()) is dict
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert (weight.item(), optimizer.state["count"]) == (pytest.approx(-1), 3)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_curvature_that_would_overflow_its_points_is_held(kind, either_path):
    layer, c = nn.Embedding(1, 2, dtype=kind), manopt.Curvature()
    layer.weight.data = torch.tensor([[0.5, 0]], dtype=kind)
    manopt.nn.constrain(layer, "weight", PoincareBall(2, c))
    c.log_c.grad, optimizer = torch.tensor(200.0), RiemannianSGD(layer, 1.0)
    failing_step(optimizer, "log c must be")
    assert (c.log_c.item(), layer.weight[0, 0].item()) == (0, 0.5)
    c.log_c.grad = torch.tensor(2 * math.log(2))
    optimizer.step()
    assert layer.weight[0, 0].item() == pytest.approx(1)


def test_a_master_copy_follows_the_curvature_even_if_its_weight_sits_out_after_loading():
    layer, c = nn.Embedding(1, 2, dtype=torch.bfloat16), manopt.Curvature()
    layer.weight.data = torch.tensor([[0.5, 0]], dtype=torch.bfloat16)
    manopt.nn.constrain(layer, "weight", PoincareBall(2, c))
    layer.weight.grad, optimizer = torch.zeros_like(layer.weight), RiemannianSGD(layer, 1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    layer.weight.grad, c.log_c.grad = None, torch.tensor(2e-4)
    optimizer.step()
    assert optimizer.state[layer.weight]["master"][0, 0].item() == pytest.approx(0.50005)
