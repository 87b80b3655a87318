"""Where a weight starts that is far from its manifold."""

import pytest
import scipy.linalg
import torch
from support import F64, close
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
    with pytest.warns(UserWarning, match="weight moved far.*zero or of low rank") as caught:
        bind(layer)
    assert [warning.filename for warning in caught] == [__file__]
    assert check(layer)["weight"] < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_of_half_precision_is_not_taken_for_rank(dtype):
    with pytest.warns(UserWarning, match="of low rank"):
        orthogonal(holding((torch.randn(40, 2) @ torch.randn(2, 12)).to(dtype)))


def test_the_warning_as_an_error_changes_nothing():
    layer = holding(torch.zeros(8, 4))
    with pytest.raises(UserWarning, match="zero or of low rank"):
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
@pytest.mark.parametrize("scale", [3, 1e25])
def test_points_outside_are_reflected_and_the_others_stay(manifold, scale, dtype):
    value = manifold.random_point(5, dtype=dtype)
    value[:2] = scale * torch.randn_like(value[:2])
    value[:2].view(2, -1)[:, 0] = -scale
    x, wanted = value[:2].double(), value[:2].double().abs()
    if isinstance(manifold, manopt.PoincareBall):
        wanted = x / x.square().sum(-1, True)
    elif isinstance(manifold, manopt.SPD):
        wanted = torch.stack([torch.tensor(scipy.linalg.polar(a + a.T)[1]) / 2 for a in x])
    elif isinstance(manifold, manopt.Simplex):
        wanted /= wanted.sum(-1, True)
    elif isinstance(manifold, manopt.DoublyStochastic):
        for axis in [-1, -2] * 500:
            wanted /= wanted.sum(axis, True)
    layers = [holding(value.clone()) for _ in range(2)]
    with pytest.warns(UserWarning, match="2 of its 5 points lay outside"):
        constrain(layers[0], "weight", manifold)
    with pytest.warns(UserWarning, match="2 of its 5 points lay outside"):
        apply_constraints(layers[1], {"weight": manifold})
    layers.append(constrain(holding(manifold.random_point(5, dtype=dtype)), "weight", manifold))
    layers[2].weight.data.copy_(value)
    project_(layers[2])
    for layer in layers:
        close(layer.weight[:2] / wanted, torch.ones_like(wanted), 1e-5)
        close(layer.weight[2:], value[2:], 1e-6)


@pytest.mark.parametrize(
    ("manifold", "point"),
    [
        (manopt.PoincareBall(2, 4.0), [0.3, 0.4]),
        (manopt.SPD(2), [[1.0, 0], [0, 0]]),
        (manopt.Positive(2), [1.0, 0]),
        (manopt.Simplex(2), [1.0, 0]),
        (manopt.DoublyStochastic(2), [[1.0, 0], [0, 1]]),
    ],
)
@pytest.mark.parametrize("rounding", [0, 1e-6, 1e-4])
def test_a_point_at_the_boundary_is_projected(manifold, point, rounding):
    point = torch.tensor(point)
    point = point * (1 + rounding) - rounding * (point == 0)
    value = torch.stack([point, manifold.random_point()])
    with pytest.warns(UserWarning, match="1 of its 2 points lay outside or on the boundary"):
        layer = constrain(holding(value.clone()), "weight", manifold)
    close(layer.weight.data, value, 1e-3)
    close(layer.weight.data, manifold.project(value), 0)
    assert manifold.contains(layer.weight).all()


@pytest.mark.parametrize("manifold", OPEN, ids=repr)
def test_zero_or_a_start_inside_is_ordinary(manifold):
    inside = manifold.random_point(3)
    for value in (torch.zeros_like(inside), inside * (1 - 0.01 * torch.rand_like(inside))):
        assert check(constrain(holding(value), "weight", manifold))["weight"] < 1e-5


@pytest.mark.parametrize(
    ("make", "manifold"),
    [
        (lambda: nn.Embedding(50, 16), manopt.PoincareBall(16, 2.0)),
        (lambda: nn.Linear(6, 6), manopt.SPD(6)),
        (lambda: nn.Linear(6, 3), manopt.Positive(6)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*points lay outside")
def test_a_default_layer_trains_on_an_open_manifold(make, manifold):
    weight = (layer := constrain(make(), "weight", manifold)).weight
    target = manifold.random_point(*weight.shape[: -len(manifold.shape)])
    optimizer, losses = manopt.optim.RiemannianAdam(layer, lr=0.2), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((weight - target).square().sum())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.25 * losses[0]  # From the projection, 0.5 to 0.7 would be left.


@pytest.mark.filterwarnings("ignore:.*points lay outside")
def test_a_default_embedding_in_half_precision_and_on_the_hyperboloid():
    table = nn.Embedding(50, 16, dtype=torch.bfloat16)
    x = table.weight.detach().to(F64)
    constrain(table, "weight", manopt.PoincareBall(16, manopt.Curvature(2.0)))
    close(table.weight.double(), x / (2 * x.square().sum(-1, True)), 1e-3)
    assert check(constrain(nn.Embedding(50, 16), "weight", manopt.Lorentz(15)))["weight"] < 1e-5
