"""The warning that constraining has moved a weight far."""

import math

import pytest
import torch
from torch import nn

import manopt
from manopt.nn import apply_constraints, check, constrain, orthogonal, project_, unit_norm


def holding(value):
    return nn.ParameterDict({"weight": nn.Parameter(value)})


@pytest.mark.parametrize("bind", [orthogonal, unit_norm])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(a, marks=pytest.mark.slow) for a in (torch.bfloat16, torch.cfloat)),
    ],
)
def test_a_fresh_layer_is_constrained_in_silence(bind, dtype):
    sizes = [(1, 1), (1, 7), (2, 2), (3, 2), (8, 8), (64, 64), (5, 90)]
    layers = [nn.Linear(*size) for size in sizes] + [nn.Conv2d(*size, 3) for size in sizes]
    for layer in [*layers, nn.Embedding(3, 9, padding_idx=0)]:
        for factor in (1e-30, 1, 1e3):
            bound = bind(holding((factor * layer.weight.data).to(dtype)))
            assert check(bound)["weight"] < (0.1 if dtype == torch.bfloat16 else 1e-4)


@pytest.mark.parametrize(
    ("value", "bind"),
    [
        (torch.zeros(8, 2), orthogonal),
        (torch.ones(8, 4), orthogonal),
        (1e-30 * torch.ones(4, 8, dtype=torch.complex64), orthogonal),
        (torch.eye(6)[:, :2].flip(0), lambda layer: orthogonal(layer, blocks=3, which=[0, 2])),
        (torch.zeros(8, 2), unit_norm),
        (torch.zeros(3, 3), lambda layer: constrain(layer, "weight", manopt.SpecialOrthogonal(3))),
        (torch.zeros(3, 2), lambda layer: constrain(layer, "weight", manopt.Oblique(3, 2))),
        (torch.zeros(8, 2), lambda layer: apply_constraints(layer, {"*": "orthogonal"})),
    ],
)
def test_a_weight_without_a_direction_is_warned_of_at_the_callers_line(value, bind, device):
    layer = holding(value.to(device, copy=True))
    with pytest.warns(UserWarning, match="weight.* moved far.*zero or of low rank") as caught:
        bind(layer)
    assert [warning.filename for warning in caught] == [__file__]
    assert check(layer)["weight"] < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_of_half_precision_is_not_taken_for_rank(dtype):
    with pytest.warns(UserWarning, match="of low rank"):
        orthogonal(holding((torch.randn(40, 2) @ torch.randn(2, 12)).to(dtype)))


def test_the_warning_gives_the_distance_and_as_an_error_changes_nothing():
    layer = holding(torch.zeros(8, 4))
    with pytest.raises(UserWarning, match=f"by {3 * math.sqrt(4):.3g},"):
        orthogonal(layer, scale=3)
    assert not layer.weight.any()
    assert check(layer) == {}


def test_a_free_block_may_be_zero_and_project_is_never_warned_of():
    layer = orthogonal(
        holding(torch.cat([torch.randn(2, 3), torch.zeros(2, 3)])), blocks=2, which=[0]
    )
    assert not layer.weight[2:].any()
    nn.init.zeros_(layer.weight)
    assert check(project_(layer))["weight"] < 1e-6


OPEN = [
    manopt.PoincareBall(6),
    manopt.SPD(4),
    manopt.Positive(6),
    manopt.Simplex(6),
    manopt.DoublyStochastic(4),
]


@pytest.mark.parametrize("manifold", OPEN, ids=repr)
def test_points_that_land_at_the_edge_are_counted(manifold):
    value = manifold.random_point(5)
    value[:2] = 3 * torch.randn_like(value[:2])
    with pytest.warns(UserWarning, match="moved far.*2 of its 5 points lay outside"):
        constrain(holding(value), "weight", manifold)


@pytest.mark.parametrize("manifold", OPEN, ids=repr)
def test_zero_or_a_start_inside_is_ordinary(manifold):
    inside = manifold.random_point(3)
    for value in (torch.zeros_like(inside), inside * (1 - 0.01 * torch.rand_like(inside))):
        assert check(constrain(holding(value), "weight", manifold))["weight"] < 1e-5


def test_a_default_embedding_is_too_large_for_the_ball_but_not_for_the_hyperboloid():
    with pytest.warns(UserWarning, match="50 of its 50 points.*HyperbolicEmbedding"):
        constrain(nn.Embedding(50, 16), "weight", manopt.PoincareBall(16))
    assert check(constrain(nn.Embedding(50, 16), "weight", manopt.Lorentz(15)))["weight"] < 1e-5
