"""What frameworks do to a constrained model works, or is reported with its cure."""

import copy
import io

import pytest
import torch
from networks import train
from support import F64, close, same
from torch import nn

import manopt
from manopt import Curvature, PoincareBall
from manopt.optim import RiemannianAdam, RiemannianSGD


def small(constrained=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
    if constrained:
        manopt.nn.orthogonal(model[1])
    return model


# Gradient scaling.


@pytest.mark.parametrize(("kind", "scaled"), [(torch.float32, False), (torch.float16, True)])
def test_only_float16_gradients_must_come_scaled(kind, scaled):
    """This is what Lightning asks before it unscales and clips."""
    optimizer = RiemannianAdam(small().to(kind))
    assert optimizer._step_supports_amp_scaling is scaled
    optimizer._step_supports_amp_scaling = not scaled
    assert optimizer._step_supports_amp_scaling is not scaled


# Tied weights.


@pytest.mark.parametrize("names", ["a", "b", "*"])
@pytest.mark.parametrize("freed", ["a", "b", "ab"])
def test_a_tied_weight_is_freed_in_all_its_layers(names, freed):
    model = nn.ModuleDict({"a": nn.Embedding(5, 3), "b": nn.Linear(3, 5)})
    model.b.weight = model.a.weight
    manopt.nn.apply_constraints(model, {f"{names}.weight": "unit_norm"})
    for name in freed:
        manopt.nn.unconstrain(model[name])
    assert manopt.nn.constraints(model) == manopt.nn.constraints(copy.deepcopy(model)) == {}


# The state of a constrained run, on a model that has lost its constraints.


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "make",
    [
        RiemannianAdam,
        lambda model: RiemannianAdam(model, second_moment="element"),
        lambda model: RiemannianSGD(model, 0.1),
        lambda model: manopt.optim.RiemannianOptimizer(model, manopt.Momentum),
        manopt.optim.RiemannianMuon,
    ],
    ids=["adam", "element", "no slots", "any rule", "muon"],
)
@pytest.mark.parametrize("options", [{}, {"blocks": 3, "which": [1]}], ids=["whole", "a block"])
def test_lost_constraints_are_refused_until_they_are_back(make, options, device):
    model, bare = (small(constrained=False).to(device) for _ in range(2))
    manopt.nn.orthogonal(model[1], **options)
    train(model, optimizer := make(model), 2)
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    bare.load_state_dict(weights)
    (resumed := make(bare)).load_state_dict(state)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"1\.weight .* Stiefel.*apply_constraints"):
            train(bare, resumed, 1)
    same(bare.state_dict(), weights)
    manopt.nn.orthogonal(bare[1], **options)
    same(train(bare, resumed, 2), train(model, optimizer, 2))


# Learned curvature.


def tables(c=1.0):
    ball = PoincareBall(2, Curvature(c, dtype=F64))
    layers = (nn.Embedding.from_pretrained(ball.random_point(3, dtype=F64), False) for _ in "ab")
    model = nn.ModuleList(manopt.nn.constrain(layer, "weight", ball) for layer in layers)
    model.ball = ball
    return model


def step_tables(model, optimizer):
    optimizer.zero_grad()
    model.ball.dist(model[0].weight, model[1].weight).square().sum().backward()
    optimizer.step()
    return copy.deepcopy(model.state_dict())


KEYS = ["0.weight_curvature.log_c", "1.weight_curvature.log_c"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_shared_curvature_passes_through_safetensors(assign, device):
    safetensors = pytest.importorskip("safetensors.torch")
    model, fresh = tables(0.3).to(device), tables().to(device)
    state = safetensors.load(safetensors.save(model.state_dict()))
    fresh.load_state_dict({key: a.to(device) for key, a in state.items()}, assign=assign)
    assert fresh.ball.c is fresh[0].weight_curvature is fresh[1].weight_curvature
    assert fresh.ball.c().item() == pytest.approx(0.3)
    same(*(step_tables(own, RiemannianAdam(own, 0.1)) for own in (fresh, model)))


@pytest.mark.parametrize("gone", [KEYS[:1], KEYS[1:], KEYS])
def test_one_entry_of_a_shared_curvature_stands_for_all(gone):
    """As `safetensors.torch.save_model` leaves them, where they share memory."""
    state, model = tables(0.3).state_dict(), tables()
    kept = {key: a for key, a in state.items() if key not in gone}
    for _ in range(2):
        missing = model.load_state_dict(kept, strict=False).missing_keys
        assert missing == (KEYS if gone == KEYS else [])
    assert model.ball.c().item() == pytest.approx(1 if gone == KEYS else 0.3)


def test_a_curvature_that_was_lost_with_its_constraint_is_named():
    model = tables()
    step_tables(model, optimizer := RiemannianAdam(model))
    bare = nn.ModuleList(nn.Embedding(3, 2) for _ in model)
    with pytest.raises(ValueError, match="learned Curvature.*apply_constraints"):
        RiemannianAdam(bare).load_state_dict(optimizer.state_dict())


def test_a_state_dict_still_follows_its_model():
    model = tables()
    live, again = model.state_dict(), model.state_dict()
    after = step_tables(model, RiemannianAdam(model, 0.1))
    assert live[KEYS[0]] == again[KEYS[0]] == model.ball.c.log_c != 0
    model.load_state_dict(live)
    same(model.state_dict(), after)
    assert all(model.state_dict(keep_vars=True)[key] is model.ball.c.log_c for key in KEYS)


class Head(nn.Module):
    """Uses a curvature on activations alone."""

    def __init__(
        self,
    ):
        super().__init__()
        self.linear, self.ball = nn.Linear(8, 3, dtype=F64), PoincareBall(3, Curvature(dtype=F64))
        self.curvature = self.ball.c

    def forward(self, x):
        return self.ball.exp(self.ball.origin(dtype=F64), self.linear(x.flatten(1)))


@pytest.mark.parametrize("make", [RiemannianAdam, torch.optim.Adam])
def test_a_curvature_on_activations_trains_as_any_parameter(make):
    model = Head()
    twin = copy.deepcopy(model)
    expected = train(twin, torch.optim.Adam(twin.parameters()))
    close(train(model, make(model.parameters())), expected)
    assert model.curvature.log_c.abs() > 1e-3


def test_a_curvature_is_not_stepped_without_its_points():
    model = tables()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="shares a learned Curvature.*freeze"):
        step_tables(model, RiemannianAdam(model.ball.c))
    same(model.state_dict(), before)


def test_a_curvature_that_a_functional_call_has_replaced_is_refused():
    model = tables()
    step_tables(model, optimizer := RiemannianAdam(model))
    model.forward = lambda: None
    torch.func.functional_call(model, model.state_dict())
    with pytest.raises(ValueError, match="tensor in place of its parameter"):
        step_tables(model, optimizer)


def classifier():
    ball = PoincareBall(3, Curvature(dtype=F64))
    layers = manopt.nn.ToHyperbolic(ball), manopt.nn.HyperbolicLogits(ball, 2, dtype=F64)
    return nn.Sequential(*layers), torch.randn(5, 3, dtype=F64)


def step_classifier(model, x, optimizer):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@pytest.mark.parametrize("make", [RiemannianAdam, torch.optim.Adam])
@pytest.mark.parametrize("remake", [lambda model: model, copy.deepcopy, assigned])
@pytest.mark.parametrize("later", [False, True])
def test_a_curvature_on_activations_never_stops_training_in_silence(make, remake, later):
    model, x = classifier()
    model = remake(model)
    log_c, optimizer = model[0].curvature.log_c, make(model.parameters())
    torch.func.functional_call(model, model.state_dict(), x)
    with pytest.raises(ValueError, match=r"functional_call.*named_parameters\(\)"):
        step_classifier(model, x, make(model.parameters()) if later else optimizer)
    assert model[0].curvature.log_c is log_c
    step_classifier(model, x, optimizer)
    close(log_c.abs().item(), 1e-3, 1e-6)  # Adam's first step is as long as its rate.


def test_a_displaced_curvature_stops_no_optimizer_that_was_not_to_train_it():
    (frozen, x), (model, _), (other, _) = classifier(), classifier(), classifier()
    frozen[0].curvature.requires_grad_(False)
    for displaced in (frozen, other):
        torch.func.functional_call(displaced, displaced.state_dict(), x)
    step_classifier(frozen, x, torch.optim.Adam(frozen.parameters()))
    given = {name: a.detach().clone().requires_grad_() for name, a in model.named_parameters()}
    call = lambda x: torch.func.functional_call(model, given, x)  # noqa: E731
    step_classifier(call, x, torch.optim.Adam(given.values()))
    close(given["0.curvature.log_c"].abs().item(), 1e-3, 1e-6)
