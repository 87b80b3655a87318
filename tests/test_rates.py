"""By default, an optimizer's rate means what it does in torch."""

import copy
import functools
from dataclasses import dataclass, field

import pytest
import torch
from support import F64, close
from torch import nn

import manopt
from manopt.optim import RiemannianAdam, RiemannianAdamW, RiemannianOptimizer, RiemannianRMSprop

ADAPTIVE = {
    "Adam": (RiemannianAdam, torch.optim.Adam),
    "AdamW": (RiemannianAdamW, functools.partial(torch.optim.AdamW, weight_decay=0)),
    "RMSprop": (RiemannianRMSprop, torch.optim.RMSprop),
    "centred": [
        functools.partial(make, centered=True, momentum=0.5)
        for make in (RiemannianRMSprop, torch.optim.RMSprop)
    ],
    "rule": (functools.partial(RiemannianOptimizer, rule=manopt.Adam), torch.optim.Adam),
}


def move(make, weight, grads, lr):
    """How far the entries go, in root mean square."""
    start, optimizer = weight.detach().clone(), make([weight], lr=lr)
    for weight.grad in grads:
        optimizer.step()
    getattr(optimizer, "check", int)()
    return (weight - start).square().mean().sqrt().item()


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: manopt.nn.orthogonal(nn.Linear(40, 40)),
        lambda: manopt.nn.orthogonal(nn.Linear(70, 90), scale=30),
        lambda: manopt.nn.orthogonal(nn.Conv2d(8, 6, 3), blocks=2, scale=0.5),
        lambda: manopt.nn.unit_norm(nn.Linear(50, 9)),
    ],
)
def test_entries_move_as_far_as_in_torch(name, layer, either_path):
    layer = layer()
    weight, grads = layer.weight, 100 * torch.randn(3, *layer.weight.shape)
    ours, theirs = ADAPTIVE[name]
    expected = move(theirs, nn.Parameter(weight.detach().clone()), grads, 1e-4)
    assert 0.7 < move(ours, weight, grads, 1e-4) / expected < 1.1


@pytest.mark.parametrize("rank", [1, 768])
def test_a_large_frame_takes_its_long_step(rank, either_path):
    layer = nn.Linear(768, 768)
    layer.weight.data = torch.linalg.qr(layer.weight.data).Q.contiguous()
    grad = torch.randn(768, rank) @ torch.randn(rank, 768)
    assert 7e-4 < move(RiemannianAdam, manopt.nn.orthogonal(layer).weight, [grad], 1e-3) < 1e-3
    close(layer.weight.T @ layer.weight, torch.eye(768), 1e-5)


def test_centred_rmsprop_finds_the_nearest_frame():
    layer, target = manopt.nn.orthogonal(nn.Linear(3, 5, dtype=F64)), torch.randn(5, 3, dtype=F64)
    optimizer = RiemannianRMSprop([layer.weight], 0.02, alpha=0.9, centered=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.985)
    for _ in range(400):
        layer.weight.grad = -target
        optimizer.step()
        schedule.step()
    u, _, vh = torch.linalg.svd(target, full_matrices=False)
    close(layer.weight.data, u @ vh, 1e-4)


def mixed():
    table = nn.Embedding(4, 3)
    table.weight.data /= 10
    manopt.nn.constrain(table, "weight", manopt.PoincareBall(3))
    return nn.Sequential(table, manopt.nn.orthogonal(nn.Linear(3, 3, bias=False))).double()


def stepped(optimizer):
    """The shapes of the second moments after a step."""
    weights = optimizer.param_groups[0]["params"]
    for weight in weights:
        weight.grad = weight.detach().cos()
    optimizer.step()
    names = ("exp_avg_sq", "square_avg", "second_moment", "square_average")
    return [a.shape for w in weights for key, a in optimizer.state[w].items() if key in names]


@dataclass(frozen=True)
class Inheriting(manopt.Adam):
    pass


@dataclass(frozen=True)
class Insisting(manopt.Adam):
    second_moment: str = field(default="point", kw_only=True)


@pytest.mark.parametrize(
    ("rule", "options", "shape"),
    [
        (manopt.RMSProp, {}, (3, 3)),
        (Inheriting, {}, (3, 3)),
        (functools.partial(manopt.Adam, eps=1e-6), {}, (3, 3)),
        (manopt.Adam, {"second_moment": "point"}, (1, 1)),
        (functools.partial(manopt.Adam, second_moment="point"), {}, (1, 1)),
        (Insisting, {}, (1, 1)),
    ],
)
def test_each_weight_gets_its_own_choice_unless_told(rule, options, shape):
    model = mixed()
    assert stepped(RiemannianOptimizer(model, rule, **options)) == [(4, 1), shape]


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize(("made", "loading"), [("point", None), (None, "point")])
def test_a_loaded_state_keeps_its_setting(name, made, loading):
    make, model = ADAPTIVE[name][0], mixed()
    stepped(optimizer := make(model, second_moment=made))
    resumed = make(twin := copy.deepcopy(model), second_moment=loading)
    resumed.load_state_dict(optimizer.state_dict())
    assert stepped(optimizer) == stepped(resumed) == [(4, 1), (1, 1) if made else (3, 3)]
    close([*twin.parameters()], [*model.parameters()], 0)


def test_torchs_state_is_by_element():
    layer = manopt.nn.orthogonal(nn.Linear(3, 3, bias=False))
    stepped(theirs := torch.optim.Adam([nn.Parameter(layer.weight.detach().clone())]))
    ours = RiemannianAdam(layer, second_moment="point")
    ours.load_state_dict(theirs.state_dict())
    assert stepped(ours) == [(3, 3)]
    assert ours.state[layer.weight]["step"] == 2
