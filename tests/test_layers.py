"""`manopt.nn`: constraining, checking, projecting and clipping."""

import copy
import gc
import math
import weakref

import pytest
import scipy.linalg
import torch
from networks import loss_of, network
from support import F64, close, same
from torch import nn
from torch.nn.utils import parametrizations, prune

import manopt
from manopt.nn import (
    check,
    clip_grad_norm_,
    constrain,
    orthogonal,
    project_,
    unconstrain,
    unit_norm,
)
from manopt.optim import RiemannianAdam, RiemannianSGD


def random_steps(layer):
    optimizer = RiemannianAdam(layer.parameters(), lr=0.1)
    before = layer.weight.detach().clone()
    for _ in range(3):
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
    assert (layer.weight - before).norm() > 0.05


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(50, 8),
        lambda: nn.Linear(8, 50),
        lambda: nn.Linear(8, 8),
        lambda: nn.Conv2d(20, 40, 3),
        lambda: nn.Conv2d(20, 40, 3).to(memory_format=torch.channels_last),
        lambda: nn.Conv2d(32, 32, 3, groups=32),
        lambda: nn.Conv1d(2, 6, 3),
        lambda: nn.ConvTranspose3d(4, 3, 2),
        lambda: nn.Embedding(30, 4),
    ],
)
@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_orthogonal_projects_the_flattened_weight_and_keeps_it_so(make, scale, device):
    layer = make().to(device, F64)
    weight, keys = layer.weight, list(layer.state_dict())
    nearest = scipy.linalg.polar(weight.detach().flatten(1).cpu().numpy())[0]
    assert orthogonal(layer, "weight", scale=scale) is layer
    close(layer.weight.flatten(1).cpu(), scale * torch.from_numpy(nearest))
    assert layer.weight is weight
    assert type(weight) is nn.Parameter
    assert list(layer.state_dict()) == keys
    random_steps(layer)
    values = torch.linalg.svdvals(layer.weight.flatten(1))
    close(values, torch.full_like(values, scale))


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_unit_norm_along_any_axis(dim, device):
    layer = nn.Conv1d(4, 6, 3).to(device, F64)
    expected = nn.functional.normalize(layer.weight, dim=dim)
    close(unit_norm(layer, dim=dim).weight.data, expected)
    random_steps(layer)
    close(layer.weight.data, nn.functional.normalize(layer.weight, dim=dim))


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 4)])
def test_complex_weights_stay_unitary_or_of_unit_norm(shape, either_path):
    frame, rows = (
        bind(nn.Linear(*shape, dtype=torch.complex128)) for bind in (orthogonal, unit_norm)
    )
    for layer in (frame, rows):
        random_steps(layer)
    values = torch.cat([torch.linalg.svdvals(frame.weight), rows.weight.norm(dim=1)])
    close(values, torch.ones_like(values))


def test_constrain_takes_leading_axes_as_a_batch():
    layer = constrain(nn.Conv2d(2, 4, 3).double(), "weight", manopt.SpecialOrthogonal(3))
    random_steps(layer)
    close(layer.weight.det(), torch.ones(4, 2, dtype=F64))


def test_a_weight_that_complies_is_left_alone(dtype):
    layer = nn.Linear(50, 8, dtype=dtype)
    kept = nn.init.orthogonal_(layer.weight).detach().clone()
    same(orthogonal(layer).weight.data, kept)


def test_a_weight_of_zeros_becomes_a_point():
    layer = nn.Linear(5, 3)
    nn.init.zeros_(layer.weight)
    with pytest.warns(UserWarning, match="moved far"):
        orthogonal(layer)
    close(layer.weight @ layer.weight.T, torch.eye(3), 1e-6)


def test_check_reports_distances_and_project_cures_them():
    model = nn.Sequential(
        orthogonal(nn.Linear(4, 9), scale=2), unit_norm(nn.Linear(9, 3)), nn.Linear(3, 1)
    )
    with torch.no_grad():
        model[0].weight *= 1.5
        model[1].weight[1] *= 1.25
    assert check(model) == pytest.approx({"0.weight": 2, "1.weight": 0.25}, rel=1e-5)
    with pytest.raises(ValueError, match=r"0.weight is not on Stiefel.*manopt.nn.project_"):
        step_with_ones(model, RiemannianAdam(model))
    with pytest.raises(ValueError, match=r"weight of Linear\(in_features=4, out_features=9"):
        step_with_ones(model, RiemannianAdam(model.parameters()))
    assert max(check(project_(model)).values()) < 1e-6
    nn.init.constant_(model[1].weight, math.nan)
    assert check(model)["1.weight"] == math.inf


def step_with_ones(model, optimizer):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()


def test_a_record_keeps_no_model_alive():
    gc.disable()
    try:
        model = network()
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "change",
    [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_constraint_is_not_lost_to_reparametrisation(change, copied):
    layer = orthogonal(nn.Linear(4, 6))
    layer = change(copy.deepcopy(layer) if copied else layer)
    with pytest.raises(ValueError, match="no longer a parameter"):
        RiemannianAdam(layer.parameters())
    assert check(unconstrain(layer)) == {}


def test_reparametrising_a_lone_weight_or_one_in_training_is_noticed():
    layer = parametrizations.weight_norm(orthogonal(nn.Linear(4, 4, bias=False)))
    with pytest.raises(ValueError, match="no longer a parameter"):
        RiemannianAdam(layer)
    layer = orthogonal(nn.Linear(4, 4))
    step_with_ones(layer, optimizer := RiemannianAdam(layer))
    prune.l1_unstructured(layer, "weight", 0.5)
    with pytest.raises(ValueError, match="no longer a parameter"):
        optimizer.step()


def test_a_parameter_that_outlives_its_layer_stays_constrained():
    exported = torch.export.export(orthogonal(nn.Linear(3, 5)), (torch.ones(3),)).module()
    gc.collect()
    random_steps(exported)
    close(exported.weight.T @ exported.weight, torch.eye(3), 1e-6)


def test_tied_weights_that_assignment_has_parted_are_refused():
    model = tied()
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(ValueError, match="tie them again"):
        step_with_ones(model, RiemannianAdam(model))


def tied():
    first, second = unit_norm(nn.Linear(3, 3)), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: orthogonal(torch.eye(3)), TypeError, "layer must be a torch.nn.Module"),
        (lambda: orthogonal(nn.Linear(2, 2), "w"), ValueError, r"\['weight', 'bias'\], got 'w'"),
        (lambda: orthogonal(nn.Linear(2, 2), "bias"), ValueError, "at least 2 axes"),
        (lambda: orthogonal(nn.Linear(2, 2), scale=0), ValueError, "scale must be positive"),
        (lambda: orthogonal(nn.LazyLinear(2)), ValueError, "run the lazy layer once"),
        (
            lambda: constrain(nn.Linear(2, 2), "weight", manopt.Unitary(2)),
            TypeError,
            "a complex dtype",
        ),
        (lambda: unit_norm(nn.Linear(2, 2), dim=2), ValueError, "dim must be an axis"),
        (lambda: unconstrain(nn.Linear(2, 2)), ValueError, "not constrained"),
        (
            lambda: constrain(nn.Linear(2, 3), "weight", manopt.Sphere(3)),
            ValueError,
            r"got \(3, 2\)",
        ),
        (lambda: constrain(nn.Linear(2, 3), "weight", "sphere"), TypeError, "must be a Manifold"),
        (
            lambda: constrain(nn.Linear(2, 3), "weight", manopt.Product((manopt.Sphere(2),))),
            TypeError,
            "weight is one tensor",
        ),
        (lambda: check(network().parameters()), TypeError, "model must be"),
        (lambda: check(network().to("meta")), ValueError, "meta device"),
        (lambda: clip_grad_norm_([], -1), ValueError, "max_norm"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_tied_weights_cannot_have_two_constraints():
    model = tied()
    kept = model[0].weight.detach().clone()
    with pytest.raises(ValueError, match="two different constraints"):
        orthogonal(model[1])
    same(model[0].weight.data, kept)


@pytest.mark.parametrize("by_group", [False, True])
def test_clipping_ignores_a_large_normal_part(by_group):
    layer = nn.Linear(3, 1, bias=False, dtype=F64)
    layer.weight.data = torch.tensor([[1.0, 0, 0]], dtype=F64)
    group = {"params": [layer.weight], "manifold": manopt.Sphere(3)}
    optimizer = RiemannianSGD([group] if by_group else unit_norm(layer), lr=1.0)
    layer.weight.grad = torch.tensor([[1e6, 3, 4]], dtype=F64)
    assert clip_grad_norm_(layer.parameters(), 0.5).item() == pytest.approx(5)
    optimizer.step()
    close(
        layer.weight.data, nn.functional.normalize(torch.tensor([[1, -0.3, -0.4]], dtype=F64)), 1e-6
    )


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_equals_torchs_without_constraints(order, limit):
    ours = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
    theirs = copy.deepcopy(ours)
    for model in (ours, theirs):
        loss_of(model).backward()
    close(
        clip_grad_norm_(ours, limit, order),
        nn.utils.clip_grad_norm_(theirs.parameters(), limit, order),
    )
    close([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])


@pytest.mark.parametrize("bind", [unit_norm, orthogonal, lambda layer: layer])
def test_clipping_a_sparse_gradient_equals_the_dense(bind):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = bind(nn.Embedding(9, 3, sparse=sparse, dtype=F64))
        table(torch.tensor([1, 4, 1])).exp().sum().backward()
        results.append((clip_grad_norm_(table, 0.1), table.weight.grad.to_dense()))
    close(*results)


def test_clipping_leaves_gradients_that_are_not_finite_for_the_optimizer_to_report():
    layer = unit_norm(nn.Linear(3, 2))
    layer.weight.grad, layer.bias.grad = torch.full((2, 3), math.inf), torch.ones(2)
    assert not clip_grad_norm_(layer, 1.0).isfinite()
    same(layer.bias.grad, torch.ones(2))
    with pytest.raises(manopt.NonFiniteError):
        clip_grad_norm_(layer, 1.0, error_if_nonfinite=True)
