"""The optimizers' arithmetic, against torch's optimizers and the steppers."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import every_optimizer, loss_of, network, train
from support import F64, Cylinder, close, over, same
from torch import nn
from torch.optim import SGD, Adam, RMSprop

import manopt
from manopt import Euclidean, Grassmann, Sphere, Stiefel
from manopt.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD, _step

OURS = {SGD: RiemannianSGD, RMSprop: RiemannianRMSprop, Adam: RiemannianAdam}
OPTIONS = [
    (SGD, {}),
    (SGD, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.8, "foreach": True}),
    (RMSprop, {}),
    (RMSprop, {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    (RMSprop, {"centered": True, "momentum": 0.6}),
    (Adam, {}),
    (Adam, {"betas": (0.5, 0.6), "eps": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    (Adam, {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    (Adam, {"lr": torch.tensor(0.1, dtype=F64), "foreach": False}),
]
every_option = pytest.mark.parametrize(("theirs", "options"), OPTIONS, ids=str)


def descend(make, starts, grads):
    weights = [nn.Parameter(start.clone()) for start in starts]
    optimizer = make(weights)
    for row in grads:
        for weight, grad in zip(weights, row, strict=True):
            weight.grad = None if grad is None else grad.clone()
        optimizer.step()
    return [weight.detach() for weight in weights]


def gradients(starts, steps=8):
    """Random ones, with a parameter now and then left without."""
    return [
        [None if (i + 2 * step) % 5 == 1 else torch.randn_like(a) for i, a in enumerate(starts)]
        for step in range(steps)
    ]


@every_option
@pytest.mark.parametrize("manifold", [None, Euclidean(3)])
def test_equals_torch_without_constraints(theirs, options, manifold, device, either_path):
    """Naming `Euclidean` sends the parameters through the steppers' own arithmetic."""
    starts = [torch.randn(shape, dtype=F64, device=device) for shape in [(3,), (4, 3), (3,), (3,)]]
    grads = gradients(starts)
    ours = descend(
        lambda w: OURS[theirs]([{"params": w, "manifold": manifold}], **options), starts, grads
    )
    close(ours, descend(lambda w: theirs(w, **options), starts, grads))


@every_option
def test_equals_torch_on_scalars_and_complex_numbers(theirs, options):
    starts = [
        torch.randn((), dtype=F64),
        torch.randn(3, dtype=torch.complex128),
        torch.randn(0, dtype=F64),
    ]
    grads = gradients(starts)
    close(*(descend(lambda w, c=c: c(w, **options), starts, grads) for c in (OURS[theirs], theirs)))


@pytest.mark.parametrize("theirs", OURS)
def test_has_torchs_arguments_and_defaults(theirs):
    weights = [torch.zeros(1)]
    assert theirs(weights).defaults.items() <= OURS[theirs](weights).defaults.items()


@pytest.mark.parametrize("theirs", [SGD, Adam])
def test_fused_kernels(theirs):
    starts = [torch.randn(5, dtype=F64)]
    grads = gradients(starts)
    close(
        *(descend(lambda w, c=c: c(w, fused=True), starts, grads) for c in (OURS[theirs], theirs))
    )


PAIRS = [
    (RiemannianSGD, {}, manopt.GradientDescent, {}),
    (RiemannianSGD, {"momentum": 0.9, "dampening": 0.1}, manopt.Momentum, {}),
    (RiemannianRMSprop, {"second_moment": "point"}, manopt.RMSProp, {"rho": 0.99, "eps": 1e-8}),
    (RiemannianAdam, {"amsgrad": True, "second_moment": "point"}, manopt.Adam, {"amsgrad": True}),
    (RiemannianAdam, {}, manopt.Adam, {"second_moment": "element"}),
]


@pytest.mark.parametrize(("optimizer", "options", "stepper", "arguments"), PAIRS)
@over([Sphere(3), Stiefel(5, 2), Stiefel(3, 3), Grassmann(5, 2, retraction="qr"), Cylinder()])
def test_each_parameter_follows_the_stepper(
    optimizer, options, stepper, arguments, manifold, device, either_path
):
    starts = [
        manifold.random_point(*batch, dtype=F64, device=device)
        for batch in [(), (), (2,), (), (2,)]
    ]
    grads = gradients(starts)
    ends = descend(
        lambda w: optimizer([{"params": w, "manifold": manifold}], 0.05, **options), starts, grads
    )
    for i, x in enumerate(starts):
        state = None
        for row in grads:
            if row[i] is not None:
                x, state = stepper(manifold, **arguments).step(0.05, x, row[i], state)
        close(ends[i], x)


def test_parameters_of_one_shape_are_one_update(plain, monkeypatch):
    shapes, update = [], _step.updated
    monkeypatch.setattr(_step, "updated", lambda *a: shapes.append(a[3].shape) or update(*a))
    layers = nn.ModuleList(manopt.nn.orthogonal(nn.Linear(4, 9)) for _ in range(12))
    sum(layer(torch.ones(4)).square().sum() for layer in layers).backward()
    RiemannianAdam(layers).step()
    assert shapes == [(12, 9, 4)]


def test_a_scaled_weight_moves_as_far_as_a_plain_one_would():
    layer = manopt.nn.orthogonal(nn.Linear(6, 2, bias=False).double(), scale=10)
    start, layer.weight.grad = layer.weight.detach().clone(), torch.randn(2, 6, dtype=F64)
    RiemannianAdam(layer, lr=1e-3, second_moment="point").step()
    assert (layer.weight - start).norm().item() == pytest.approx(1e-3, rel=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (RiemannianRMSprop, {"lr": 0.002, "centered": True, "momentum": 0.7}),
        (RiemannianAdam, {"lr": 0.03}),
        (RiemannianSGD, {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    ],
)
def test_maximize_climbs_to_the_top(optimizer, options, either_path):
    weight, top = nn.Parameter(Stiefel(4, 2).random_point()), torch.eye(4, 2)
    climber = optimizer([{"params": [weight], "manifold": Stiefel(4, 2)}], maximize=True, **options)
    weight.grad = top.clone()
    for _ in range(300):
        climber.step()
    close(weight.data, top, 0.02)
    same(weight.grad, top)


def test_weight_decay_warns_once_and_spares_what_it_cannot_shrink():
    model = network()
    with pytest.warns(UserWarning, match="weight_decay is left out") as caught:
        optimizer = RiemannianAdam(model, weight_decay=0.5, decoupled_weight_decay=True)
    assert len(caught) == 1
    before = copy.deepcopy(model.state_dict())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    close(model.state_dict(), {k: v * (1 - 5e-4) if "bias" in k else v for k, v in before.items()})


@every_option
@pytest.mark.filterwarnings("ignore:weight_decay is left out")
@pytest.mark.parametrize("manifold", [None, Sphere(3)])
def test_sparse_rows_step_as_dense_ones_and_the_rest_not_at_all(theirs, options, manifold, device):
    table, dense = (
        nn.Parameter(Sphere(3).random_point(9, dtype=F64, device=device)) for _ in range(2)
    )
    rows, others = torch.tensor([1, 4, 7], device=device), [0, 2, 3, 5, 6, 8]
    start, part = table.detach().clone(), nn.Parameter(table.detach()[rows])
    mixed = OURS[theirs]([{"params": [table, dense], "manifold": manifold}], **options)
    alone = OURS[theirs]([{"params": [part], "manifold": manifold}], **options)
    picks = torch.tensor([2, 0, 1, 0], device=device)
    for scale in (5.0, 0.1, 0.1, 1.0):
        mixed.zero_grad()
        alone.zero_grad()
        weights = scale * torch.randn(4, 3, dtype=F64, device=device)
        (
            (nn.functional.embedding(rows[picks], table, sparse=True) * weights).sum() + dense.sum()
        ).backward()
        (part[picks] * weights).sum().backward()
        mixed.step()
        alone.step()
    close(table.data[rows], part.data)
    same(table.data[others], start[others])
    assert not any(a[others].any() for a in mixed.state[table].values() if a.ndim > 1)


def test_a_sparse_step_reads_no_other_row():
    table = manopt.nn.unit_norm(nn.Embedding(50, 4, sparse=True))
    optimizer = RiemannianAdam(table)
    for poisoned in (False, True):
        if poisoned:
            table.weight.data[10:] = optimizer.state[table.weight]["exp_avg"][10:] = math.nan
        optimizer.zero_grad()
        table(torch.tensor([3, 5])).exp().sum().backward()
        optimizer.step()
    assert Sphere(4).contains(table.weight[:10]).all()


@given(
    st.lists(st.integers(0, 5), max_size=6),
    st.sampled_from(["rows", "columns", "frame"]),
    st.booleans(),
)
def test_any_sparse_gradient_takes_the_dense_first_step(indices, kind, by_entry):
    torch.manual_seed(0)
    bind = {"rows": manopt.nn.unit_norm, "frame": manopt.nn.orthogonal}.get(
        kind, lambda layer: manopt.nn.unit_norm(layer, dim=0)
    )
    sparse = bind(nn.Embedding(6, 3, dtype=F64))
    dense = copy.deepcopy(sparse)
    dense(torch.tensor(indices, dtype=torch.long)).exp().sum().backward()
    sparse.weight.grad = dense.weight.grad.to_sparse(2 if by_entry else 1)
    for table in (sparse, dense):
        RiemannianAdam(table, 0.1).step()
    close(sparse.weight, dense.weight)


@every_optimizer
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_trains_on_float32_copies(make, half, device, either_path):
    model = network(half).to(device)
    optimizer, first = make(model), loss_of(model).item()
    train(model, optimizer, 40)
    optimizer.check()
    assert loss_of(model) < 0.6 * first
    numbers = [a for own in optimizer.state.values() for k, a in own.items() if k != "geometry"]
    assert {a.dtype for a in numbers} == {torch.float32}
    for weight in model.parameters():
        same(optimizer.state[weight]["master"].to(half), weight.data)
    master = optimizer.state[model[4].weight]["master"]
    assert Stiefel(7, 7).contains(master)


@pytest.mark.parametrize("manifold", [None, Sphere(2)])
def test_steps_too_small_for_bfloat16_add_up_and_edits_are_noticed(manifold):
    weight = nn.Parameter(torch.tensor([0.6, 0.8], dtype=torch.bfloat16))
    optimizer = RiemannianSGD([{"params": [weight], "manifold": manifold}], lr=1e-4)
    weight.grad = torch.tensor([0.8, -0.6], dtype=torch.bfloat16)
    for _ in range(500):
        optimizer.step()
    close(weight.data.float(), torch.tensor([0.56, 0.83]), 5e-3)
    weight.data = torch.tensor([1.0, 0.0], dtype=torch.bfloat16)
    optimizer.step()
    close(weight.data.float(), torch.tensor([1.0, 0.0]), 1e-3)


@every_optimizer
@pytest.mark.parametrize("name", ["5.weight", "8.bias"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_one_bad_gradient_changes_no_weight_and_no_state(
    make, name, value, nonfinite, device, either_path
):
    model = network().to(device)
    optimizer = make(model, nonfinite=nonfinite)
    train(model, optimizer, 2)
    kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    model.get_parameter(name).grad[0] = value

    def step():
        optimizer.step()
        optimizer.check()

    if nonfinite == "raise":
        with pytest.raises(manopt.NonFiniteError, match=f"{name}|earlier step"):
            step()
    else:
        step()
    same((model.state_dict(), optimizer.state_dict()["state"]), kept)
    train(model, optimizer, 1)
    optimizer.check()
    assert optimizer.skipped == (nonfinite == "skip")


def group(**options):
    return [{"params": [torch.eye(3)], **options}]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RiemannianSGD(group(differentiable=True)), ValueError, "differentiable=True"),
        (
            lambda: RiemannianAdam(group(), fused=True, foreach=True),
            ValueError,
            "fused and foreach",
        ),
        (lambda: RiemannianAdam(group(), lr=-1), ValueError, "lr must be"),
        (lambda: RiemannianAdam(group(betas=(1, 0))), ValueError, "betas must be"),
        (lambda: RiemannianAdam(group(), weight_decay=-1), ValueError, "weight_decay must be"),
        (lambda: RiemannianAdam(group(), stabilize=0), ValueError, "stabilize must be"),
        (lambda: RiemannianAdam(group(), nonfinite="zero"), ValueError, "nonfinite must be"),
        (lambda: RiemannianSGD(group(), nesterov=True), ValueError, "needs a momentum"),
        (lambda: RiemannianRMSprop(group(), alpha=1), ValueError, "alpha must be"),
        (lambda: RiemannianAdam(group(), second_moment=""), ValueError, "second_moment must be"),
        (
            lambda: RiemannianAdam(group(manifold=Sphere(4))),
            ValueError,
            "parameter 0 of group 0 must",
        ),
        (lambda: RiemannianAdam(group(manifold=Sphere)), TypeError, "must be a Manifold"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_group_cannot_contradict_a_layer():
    layer = manopt.nn.orthogonal(nn.Linear(3, 3))
    optimizer = RiemannianAdam([layer.bias])
    with pytest.raises(ValueError, match="two different constraints"):
        optimizer.add_param_group({"params": [layer.weight], "manifold": Sphere(3)})
    optimizer.add_param_group({"params": [layer.weight], "manifold": Stiefel(3, 3)})
    assert len(optimizer.param_groups) == 2


def test_a_groups_manifold_passes_to_a_second_optimizer_and_to_new_members():
    weights = [nn.Parameter(torch.eye(3)) for _ in range(2)]
    groups = [{"params": weights[:1], "manifold": Sphere(3)}]
    first = RiemannianAdam(groups)
    for second in (RiemannianSGD(groups, 0.5), RiemannianSGD(first.param_groups, 0.5)):
        second.param_groups[0]["params"] = weights
        for weight in weights:
            weight.grad = torch.ones(3, 3)
        second.step()
        close(torch.cat(weights).norm(dim=1), torch.ones(6), 1e-6)


@pytest.mark.parametrize(("theirs", "options"), [(Adam, {}), (SGD, {"momentum": 0.5})])
def test_strides_that_differ_between_weight_gradient_and_state(theirs, options, either_path):
    def run(optimizer):
        torch.manual_seed(0)
        weights = [nn.Parameter(a) for a in (torch.randn(4, 3), torch.randn(4, 6)[:, ::2])]
        stepping = optimizer(weights, lr=0.1, **options)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn(3, 4).T
            stepping.step()
            weights[0].data = weights[0].data.T.contiguous().T
        return weights

    close(run(OURS[theirs]), run(theirs), 1e-6)


def test_momentum_that_starts_late_or_is_cleared_is_as_torchs():
    def run(optimizer):
        weight = nn.Parameter(torch.zeros(2, dtype=F64))
        stepping, weight.grad = optimizer([weight], dampening=0.5), torch.ones(2, dtype=F64)
        for i in range(8):
            stepping.param_groups[0]["momentum"] = 0.9 if i > 1 else 0
            if i == 5:
                stepping.state[weight]["momentum_buffer"] = None
            stepping.step()
        return weight

    close(run(RiemannianSGD), run(SGD))


def test_repeated_sparse_rows_of_bfloat16_are_summed_in_float32():
    table = nn.Embedding.from_pretrained(
        torch.zeros(2, 1, dtype=torch.bfloat16), False, sparse=True
    )
    table(torch.zeros(2048, dtype=torch.long)).sum().backward()
    RiemannianSGD(table, 1.0).step()
    assert table.weight[0] == -2048


@pytest.mark.parametrize("make", OURS.values())
def test_autograd_hears_of_a_step_on_a_plain_weight(make):
    weight = nn.Parameter(torch.ones(3))
    (loss := weight.square().sum()).backward(retain_graph=True)
    make([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_that_a_fused_kernel_would_misread():
    weights = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    weights[0].grad_dtype = F64
    weights[0].grad = torch.ones(2, dtype=F64)
    weights[1].grad = torch.full((2,), -1j).conj().imag
    (optimizer := RiemannianSGD(weights, 0.25)).step()
    same(torch.cat(weights).data, torch.full((4,), 0.75))
    weights[1].data = torch.ones(5000)
    with pytest.raises(ValueError, match=r"must have its shape \(5000,\), got \(2,\)"):
        optimizer.step()
