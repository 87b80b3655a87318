"""What an optimizer asks of an accelerator: few calls, none that waits, and torch's results."""

import copy
import math
import warnings

import pytest
import torch
from support import F64, close, same
from torch import nn

import manopt
from benchmarks import dispatches
from benchmarks.dispatches import Operations, operations
from manopt import Sphere, Stiefel
from manopt.manifolds._host import waiting
from manopt.optim import RiemannianAdam, RiemannianSGD, _batches

# Torch's name, options, and the fused kernel that should serve.
RULES = [
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}, "_fused_adam_"),
    ("Adam", {"foreach": True, "maximize": True}, "_fused_adam_"),
    ("Adam", {"fused": False}, None),
    ("SGD", {"momentum": 0.9, "nesterov": True}, "_fused_sgd_"),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}, None),
    ("RMSprop", {"weight_decay": 0.1, "maximize": True}, "_fused_adam_"),
    ("RMSprop", {"momentum": 0.5, "centered": True}, None),
]
every_rule = pytest.mark.parametrize(("rule", "options", "kernel"), RULES)


def waits(names):
    return waiting([f"aten.{name}" for name in names])


@pytest.mark.parametrize(
    ("manifold", "batch"), [(Sphere(9), ()), (Sphere(9), (5,)), (Stiefel(9, 4), ())]
)
def test_the_calls_beside_geoopts(manifold, batch):
    for count, most in ((1, 1.5), (50, 0.1)):
        ours, theirs = dispatches.constrained(manifold, "Adam", count, batch)
        assert len(ours) <= most * len(theirs)


@pytest.mark.parametrize("rule", dispatches.RULES)
@pytest.mark.parametrize("precision", dispatches.PRECISIONS)
def test_the_calls_do_not_grow_with_the_plain_weights(rule, precision):
    few, many = (dispatches.plain(rule, precision, True, count)[0] for count in (2, 9))
    assert few == many
    assert not waits(dispatches.plain(rule, precision, False, 9)[0])
    # A scaler that unscales reads its flag of overflow, once.
    assert [name for name in many if waits([name])] == ["_local_scalar_dense"] * (
        precision != torch.float16
    )


def weights(dtype, device):
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in ((3, 2), (), (4,), (0, 2), (2, 3, 2, 2), (4,))]
    values[4] = values[4].contiguous(memory_format=torch.channels_last)
    return [nn.Parameter(a.to(device, dtype)) for a in values]


def run(optimizer, params, like):
    """One weight sits out two steps, so that the counts differ."""
    torch.manual_seed(1)
    for i in range(5):
        for j, weight in enumerate(params):
            grad = torch.randn(weight.shape).to(like).to(weight)
            weight.grad = None if j == 2 and i in (0, 3) else grad
        with Operations() as seen:
            optimizer.step()
    return seen.names


@every_rule
@pytest.mark.parametrize("precision", dispatches.PRECISIONS)
@pytest.mark.parametrize("rate", [None, torch.float32, F64], ids=["number", "float32", "float64"])
def test_plain_weights_agree_with_torch(rule, options, kernel, precision, rate, device, blind):
    ours, lr = weights(precision, device), 2**-5
    exact = [nn.Parameter(a.detach().to("cpu", F64, copy=True)) for a in ours]
    run(getattr(torch.optim, rule)(exact, lr, **options), exact, precision)
    lr = lr if rate is None else torch.tensor(lr, dtype=rate, device=device)
    optimizer = getattr(manopt.optim, f"Riemannian{rule}")(ours, lr, **options)
    names = run(optimizer, ours, precision)
    optimizer.check()
    kept = [optimizer.state[a].get("master", a).to("cpu", F64) for a in ours]
    close(kept, [a.detach() for a in exact], 1e-12 if precision == F64 else 1e-5)
    same([a.detach().cpu() for a in ours], [a.detach().to(precision) for a in kept])
    assert [optimizer.state[a]["step"].item() for a in ours[:3]] == [5, 5, 3]
    served = kernel and precision != torch.float16 and not precision == rate == F64
    assert [name for name in names if "fused" in name] == [kernel] * bool(served)


@every_rule
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", ["gradient", math.nan, -1.0, math.inf])
def test_a_bad_gradient_or_rate_moves_nothing(rule, options, kernel, precision, bad, device, blind):
    params, lr = weights(precision, device), torch.tensor(0.1, dtype=F64, device=device)
    optimizer = getattr(manopt.optim, f"Riemannian{rule}")(params, lr, **options)
    run(optimizer, params, precision)
    if bad != "gradient":
        del params[3]  # An empty weight has no point that a rate could spoil.
    before = copy.deepcopy([(a.detach(), optimizer.state[a]) for a in params])
    params[0].grad.fill_(math.nan) if bad == "gradient" else lr.fill_(bad)
    optimizer.step()
    same([(a.detach(), optimizer.state[a]) for a in params], before)
    with pytest.raises(manopt.NonFiniteError):
        optimizer.check()


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_an_edit_through_data_outlives_the_master_copy(precision, device, blind, monkeypatch):
    monkeypatch.setattr(_batches, "_LONGEST_RUN", 7)
    params = weights(precision, device)
    optimizer = RiemannianSGD(params, 1e-4)
    run(optimizer, params, precision)
    master = optimizer.state[params[4]]["master"]
    expected = master - 1e-4 * params[4].grad.float()
    params[4].data[1, 2] = expected[1, 2] = -math.inf
    optimizer.step()
    optimizer.check()
    close(master, expected, 1e-6)


@pytest.mark.parametrize(("start", "lr"), [(-math.inf, 0.1), (1.0, torch.tensor(100.0))])
def test_weight_decay_makes_no_nan(start, lr, device, blind):
    x = nn.Parameter(torch.tensor([1, start], device=device))
    x.grad, optimizer = (
        torch.zeros_like(x),
        RiemannianSGD([x], lr, weight_decay=1, nonfinite="skip"),
    )
    with warnings.catch_warnings(action="ignore"):
        for _ in range(30):
            optimizer.step()
        assert optimizer.skipped
    assert not x.isnan().any()


@pytest.mark.parametrize("factor", [0.99, -1])
def test_an_edited_weight_is_repaired_or_stays_refused(factor, device, blind):
    manifold = manopt.SpecialOrthogonal(3)
    x = nn.Parameter(manifold.random_point(device=device))
    optimizer = RiemannianAdam([{"params": [x], "manifold": manifold}], nonfinite="skip")
    x.grad = torch.randn_like(x)
    optimizer.step()
    x.detach().mul_(factor)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            optimizer.step()
        assert (optimizer.skipped, manifold.contains(x)) == (
            (3, False) if factor < 0 else (0, True)
        )


@pytest.mark.parametrize("rule", dispatches.RULES)
def test_plain_weights_step_on_the_meta_device(rule):
    layer = nn.Linear(2, 3, device="meta")
    dispatches.with_gradients([*layer.parameters()])
    optimizer = getattr(manopt.optim, f"Riemannian{rule}")(layer, 0.1)
    for lr in (0.1, torch.ones((), device="meta")):
        optimizer.param_groups[0]["lr"] = lr
        assert not waits(operations(optimizer.step))


def test_tensors_as_options_are_read_once(device, blind):
    params, number = weights(F64, device), torch.tensor(0.5, device=device)
    options = {"betas": (number, number), "weight_decay": number}
    assert not waits(run(RiemannianAdam(params, **options), params, F64))
    with pytest.raises(ValueError, match="give betas as numbers"):
        RiemannianAdam(params, capturable=True, **options)


def products(step):
    return sum(name.endswith("mm") for name in operations(step))


def test_a_step_of_unknown_length_plans_no_more_products(dtype, device, blind):
    manifold = Stiefel(30, 6)
    x = manifold.random_point(dtype=dtype, device=device)

    def count(stepper, lr):
        state = stepper.step(lr, x, x.sin())[1]
        return products(lambda: stepper.step(lr, x, x.sin(), state))

    eager = count(manopt.Adam(manifold), 1e-3)
    assert eager == (13 if dtype == F64 else 9)  # One of them checks the point.
    assert count(manopt.Adam(manifold), torch.tensor(1e-3, device=device)) <= eager
    assert count(manopt.Momentum(manifold), 1e-3) <= eager


class Circle(manopt.Manifold):
    shape, dim = (2,), 1

    def project(self, a):
        return a / torch.hypot(a[..., :1], a[..., 1:])

    def to_tangent(self, x, a):
        return a - x * (x * a).sum(-1, keepdim=True)

    def retract(self, x, v):
        return x + v


def test_stabilizing_projects_only_when_it_is_due(device, blind):
    x = nn.Parameter(torch.tensor([1.0, 0], device=device))
    optimizer = RiemannianSGD([{"params": [x], "manifold": Circle()}], 1e-3, stabilize=3)
    x.grad, projected = torch.ones_like(x), []
    optimizer.step()
    for i in range(2, 8):
        if i == 4:
            optimizer.load_state_dict(optimizer.state_dict())
        with Operations() as seen:
            optimizer.step()
        projected.append("hypot" in seen.names and i != 4)  # Loading checks the weight.
    assert projected == [False, True, False, False, True, False]


@pytest.mark.parametrize("rule", [manopt.Adam, manopt.Momentum])
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_sparse_gradients_are_not_merged(rule, sparse_dim, device, request):
    def train(device):
        torch.manual_seed(0)
        table = manopt.nn.unit_norm(nn.Embedding(7, 3, dtype=F64)).to(device)
        optimizer = manopt.optim.RiemannianOptimizer(table, rule, 0.1)
        for rows in ([4, 1, 4, 4, 0], [], [6, 1, 1]):
            indices = torch.tensor([rows, [r % 2 for r in rows]], dtype=torch.int64)[:sparse_dim]
            values = torch.randn(len(rows), *[3] * (2 - sparse_dim), dtype=F64)
            grad = torch.sparse_coo_tensor(indices, values, (7, 3), check_invariants=True)
            table.weight.grad = grad.to(device)
            with Operations() as seen:
                norm = manopt.nn.clip_grad_norm_(table, 0.5)
                optimizer.step()
        optimizer.check()
        return [
            a.cpu() for a in (table.weight.detach(), norm, *optimizer.state[table.weight].values())
        ], seen

    expected, seen = train("cpu")
    assert waits(seen.names)
    request.getfixturevalue("blind")
    actual, seen = train(device)
    close(actual, expected)
    assert not waits(seen.names)


def test_a_double_tensor_as_the_rate_steps_every_weight(device, blind):
    def train(lr):
        torch.manual_seed(0)
        layer = manopt.nn.orthogonal(nn.Linear(4, 6)).to(device)
        layer(torch.ones(4, device=device)).sin().sum().backward()
        RiemannianAdam(layer, lr).step()
        return dict(layer.state_dict())

    close(train(torch.tensor(0.01, dtype=F64, device=device)), train(0.01), 1e-6)
