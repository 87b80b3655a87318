"""`manopt.nn.constraints` and `apply_constraints`."""

import copy
import json
import warnings

import pytest
import torch
from networks import network
from support import F64, MANIFOLDS, close, over, same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import manopt
from manopt._records import recorded
from manopt.nn import apply_constraints, check, constrain, constraints, orthogonal, unit_norm
from manopt.optim import RiemannianAdam


def stored(model):
    return json.loads(json.dumps(constraints(model), allow_nan=False))


def holding(value):
    return nn.ParameterDict({"w": nn.Parameter(value.clone())})


def two_layers():
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))


@over([m for m in MANIFOLDS if not m._composite])
def test_every_manifold_comes_back_and_its_points_keep_their_bits(manifold):
    points = manifold.random_point(2, dtype=F64)
    spec = stored(constrain(holding(points), "w", manifold))
    model = apply_constraints(holding(points), spec)
    assert recorded(model, "w").manifold == manifold
    assert recorded(model, "w").layout == "plain"
    same(model.w.data, points)
    assert constraints(model) == spec


@pytest.mark.parametrize(
    ("bind", "options"),
    [
        (orthogonal, {}),
        (orthogonal, {"scale": 0.1}),
        (orthogonal, {"blocks": 3, "which": [0, 2]}),
        (orthogonal, {"batch_dims": 1}),
        (orthogonal, {"batch_dims": 1, "blocks": 2, "scale": 3.0}),
        (unit_norm, {}),
        (unit_norm, {"dim": -3}),
    ],
)
@pytest.mark.parametrize("shape", [(6, 4, 5), (24, 4, 1)])
def test_the_stored_form_is_the_function_and_its_options(bind, options, shape, device):
    start = torch.randn(shape, device=device)
    expected = bind(holding(start), "w", **options)
    spec = {"w": {"type": bind.__name__, **options}}
    assert stored(expected) == spec
    for value in (start, expected.w.data):
        model = apply_constraints(holding(value), spec)
        same(model.w.data, expected.w.data)
        assert recorded(model, "w") == recorded(expected, "w")


def test_the_stored_form_of_a_manifold_with_a_learned_curvature():
    ball = {"type": "PoincareBall", "n": 2, "c": 1.0}
    spec = {"w": {"type": "constrain", "manifold": ball, "curvature": "w_curvature"}}
    model = constrain(holding(torch.zeros(2)), "w", manopt.PoincareBall(2, manopt.Curvature()))
    assert stored(model) == spec


def test_one_pattern_serves_weights_of_different_shapes():
    def adapter(size):
        return nn.ModuleDict(
            {
                "lora_A": nn.ModuleDict({"default": nn.Linear(size, 2, bias=False)}),
                "lora_B": nn.ModuleDict({"default": nn.Linear(2, size, bias=False)}),
            }
        )

    model = nn.Sequential(adapter(5), adapter(9))
    assert apply_constraints(model, {"*.lora_A.*.weight": "orthogonal"}) is model
    assert list(check(model)) == ["0.lora_A.default.weight", "1.lora_A.default.weight"]
    for layer in model:
        close(layer.lora_A.default.weight @ layer.lora_A.default.weight.T, torch.eye(2), 1e-6)


@pytest.mark.parametrize("declared", [False, True])
def test_a_shared_curvature_comes_back_shared_and_learned(declared):
    def plain():
        model = nn.Sequential(*(holding(torch.full((3, 2), 0.1)) for _ in range(2)))
        if declared:
            model[1].c = manopt.Curvature(2.0)
        return model

    model = plain()
    ball = manopt.PoincareBall(2, model[1].c if declared else manopt.Curvature(2.0))
    for layer in model:
        constrain(layer, "w", ball)
    ball.c.log_c.data.fill_(0.3)
    again = apply_constraints(plain(), stored(model))
    first, second = (recorded(layer, "w").curvature for layer in again)
    assert first is second
    assert any(first.log_c is weight for weight in again.parameters())
    if declared:
        assert first is again[1].c
    else:
        same(first.log_c.data, ball.c.log_c.data)
    again.load_state_dict(model.state_dict())
    assert constraints(again) == constraints(model)


def test_tied_weights_are_listed_once_and_found_by_either_name():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="two different constraints"):
        apply_constraints(model, {"0.weight": "orthogonal", "1.weight": "unit_norm"})
    apply_constraints(model, {"1.weight": "unit_norm"})
    assert constraints(model) == {"0.weight": {"type": "unit_norm"}}
    apply_constraints(model, {"0.weight": "orthogonal"})
    assert constraints(model) == {"0.weight": {"type": "orthogonal"}}
    with pytest.raises(ValueError, match="two different constraints"):
        apply_constraints(nn.ParameterDict({"w": model[0].weight}), {"w": "unit_norm"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        torch.optim.swa_utils.AveragedModel,
        checkpoint_wrapper,
        lambda model: nn.Sequential(*map(checkpoint_wrapper, model)),
        lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    ],
)
def test_wrappers_leave_the_names_alone(wrap):
    spec = {"0.weight": {"type": "orthogonal"}, "1.weight": {"type": "unit_norm"}}
    wrapped = apply_constraints(wrap(two_layers()), spec)
    assert constraints(wrapped) == spec
    assert len(check(wrapped)) == 2
    by_full_name = dict(zip(check(wrapped), spec.values(), strict=True))
    assert constraints(apply_constraints(wrap(two_layers()), by_full_name)) == spec


def test_a_child_that_is_merely_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": orthogonal(nn.Linear(2, 2))})
    assert list(constraints(model)) == ["module.weight"]


def test_applying_a_models_own_constraints_keeps_its_optimizers_state():
    model = network()
    optimizer = RiemannianAdam(model)
    for _ in range(2):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        apply_constraints(model, stored(model))
    assert {state["step"].item() for state in optimizer.state.values()} == {2}


def test_the_manifolds_of_groups_are_listed_and_meta_weights_are_constrained():
    model = holding(torch.eye(3))
    optimizer = RiemannianAdam([{"params": [model.w], "manifold": manopt.SPD(3)}])
    empty = apply_constraints(holding(torch.eye(3, device="meta")), stored(model))
    assert recorded(empty, "w").manifold == manopt.SPD(3)
    del optimizer


BALL = {"type": "constrain", "manifold": {"type": "PoincareBall", "n": 6}}


@pytest.mark.parametrize(
    ("name", "entry", "error", "message"),
    [
        ("1.wieght", "orthogonal", ValueError, r"matches no parameter.*\['1.weight'"),
        ("*.lora_A.*", "orthogonal", ValueError, "matches no parameter"),
        (1, "orthogonal", TypeError, "each key of spec"),
        ("1.*", "orthogonal", ValueError, r"spec\['1.\*'\]: 1.bias must have at least 2 axes"),
        ("*.weight", "unit_norm", ValueError, "0.weight has two different constraints"),
        ("1.weight", "orthonormal", ValueError, "type must be one of 'orthogonal'"),
        ("1.weight", None, TypeError, "must be a dict"),
        ("1.weight", {"scale": 2}, ValueError, "must have a 'type'"),
        ("1.weight", {"type": ["orthogonal"]}, ValueError, "type must be one of"),
        ("1.weight", {"type": "orthogonal", "block": 3}, ValueError, "'blocks'.*got 'block'"),
        ("1.weight", {"type": "orthogonal", "axis": 0}, ValueError, "got 'axis'"),
        ("1.weight", {"type": "orthogonal", "scale": "2"}, TypeError, "scale must be a number"),
        ("1.weight", {"type": "orthogonal", "blocks": 3.0}, TypeError, "blocks must be an int"),
        ("1.weight", {"type": "unit_norm", "dim": True}, TypeError, "dim must be an integer"),
        ("1.weight", "constrain", ValueError, "needs a 'manifold'"),
        ("1.weight", {"type": "constrain", "manifold": "SPD"}, TypeError, "must be a Manifold"),
        ("1.weight", {**BALL, "manifold": {"type": "Sphere", "m": 6}}, ValueError, "'m'"),
        ("1.weight", manopt.Sphere(5), ValueError, r"got \(3, 6\)"),
        ("1.weight", {**BALL, "curvature": True}, TypeError, "name of a module"),
        ("1.weight", {**BALL, "curvature": "1.bias"}, ValueError, "must name a Curvature"),
        ("1.weight", {**BALL, "curvature": "7.c"}, ValueError, "must name a Curvature"),
        (
            "1.weight",
            {**BALL, "manifold": manopt.Sphere(6), "curvature": "c"},
            ValueError,
            "only for a hyperbolic",
        ),
    ],
)
def test_a_wrong_entry_is_named_and_changes_nothing(name, entry, error, message):
    model = two_layers()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        apply_constraints(model, {"0.weight": "orthogonal", name: entry})
    same(dict(model.state_dict()), dict(before))
    assert constraints(model) == {}


def test_a_failed_projection_or_a_warning_that_is_raised_changes_nothing():
    model = two_layers()
    spec = {"0.weight": "orthogonal", "1.weight": {**BALL, "curvature": "1.c"}}
    before = model[0].weight.detach().clone()
    for value, error in [(torch.nan, ValueError), (5.0, UserWarning)]:
        nn.init.constant_(model[1].weight, value)
        with warnings.catch_warnings(action="error"), pytest.raises(error, match=r"1\.weight"):
            apply_constraints(model, spec)
        same(model[0].weight.data, before)
        assert constraints(model) == {}
        assert not hasattr(model[1], "c")


def test_a_spec_is_a_dict():
    with pytest.raises(TypeError, match="spec must be a dict"):
        apply_constraints(two_layers(), '{"0.weight": "orthogonal"}')
