"""A state names its geometry, however it is copied or stored."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import F64, close, same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import manopt
from benchmarks.dispatches import Operations
from manopt import Euclidean, Momentum, Product, Sphere, Stiefel
from manopt.optim import RiemannianAdam, RiemannianSGD

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
SPEC = {
    "0.weight": "orthogonal",
    "1.weight": {"type": "unit_norm", "dim": 0},
    "2.weight": {"type": "orthogonal", "blocks": 2, "dim": 1, "scale": 2.0},
    "4.weight": manopt.PoincareBall(2),
}


def by_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save({k: a.contiguous() for k, a in state.items()}))


def by_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "clone": lambda state: {k: a.clone() for k, a in state.items()},
    "double": lambda state: {k: a.double() for k, a in state.items()},
    "bfloat16": lambda state: {k: a.bfloat16() for k, a in state.items()},
    "safetensors": by_safetensors,
    "file": by_file,
}
every_copy = pytest.mark.parametrize("how", COPIES)


def momentum(manifold):
    x = manifold.random_point()
    return Momentum(manifold).step(0.1, x, x)


@every_copy
def test_a_stepper_refuses_the_copied_state_of_another_manifold(how, either_path):
    x, state = momentum(Stiefel(5, 2))
    state = COPIES[how](state)
    with pytest.raises(ValueError, match="it is for Stiefel, .* not Euclidean"):
        Momentum(Euclidean(5, 2)).step(0.1, x, x, state)
    entry = Momentum(Stiefel(5, 2)).step(0.1, x, x, state)[1]["geometry"]
    assert bytes(entry.tolist()).rstrip(b"\0") == b"Stiefel, euclidean metric"


def test_a_distributed_checkpoint_overwrites_no_other_states_name(tmp_path, either_path):
    dcp.save(momentum(Stiefel(5, 2))[1], checkpoint_id=tmp_path)
    stepper, (x, state) = Momentum(Euclidean(5, 2)), momentum(Euclidean(5, 2))
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="it is for Stiefel"):
        stepper.step(0.1, x, x, state)
    assert stepper.step(0.1, x, x, stepper.step(0.1, x, x)[1])[1]["step"] == 2


def test_long_names_that_differ_at_their_end():
    x, state = momentum(Product([Sphere(2)] * 30))
    with pytest.raises(ValueError, match="another manifold"):
        Momentum(Product([Sphere(2)] * 29 + [Euclidean(2)])).step(0.1, x, x, state)


def test_a_state_that_was_zeroed_starts_again():
    x, state = momentum(Stiefel(3, 3))
    stepper, zeros = Momentum(Stiefel(3, 3)), {k: torch.zeros_like(a) for k, a in state.items()}
    same(stepper.step(0.1, x, x.cos(), zeros), stepper.step(0.1, x, x.cos()))


def test_a_name_is_read_once_on_an_accelerator(blind, monkeypatch):
    x, state = momentum(Sphere(3))
    state, read, decode = COPIES["clone"](state), [], manopt.steppers._geometry._decoded
    monkeypatch.setattr(
        manopt.steppers._geometry, "_decoded", lambda a: read.append(a) or decode(a)
    )
    for _ in range(3):
        with Operations() as seen:
            x, state = Momentum(Sphere(3)).step(0.1, x, x, state)
    assert len(read) == 1
    assert "clone" not in seen.names


@pytest.mark.parametrize("traced", ["compile", "vmap"])
def test_traced_code_masks_the_step(traced, compiler):
    x, state = momentum(Stiefel(5, 2))
    stepper = Momentum(Euclidean(5, 2))
    if traced == "compile":
        y, state = torch.compile(stepper.step, fullgraph=True, backend="eager")(0.1, x, x, state)
    else:
        ys, states = torch.vmap(lambda x, given=state: stepper.step(0.1, x, x, given))(x[None])
        y, state = ys[0], {k: a[0] for k, a in states.items()}
    same(y, x)
    with pytest.raises(ValueError, match="it is for Stiefel"):
        stepper.check(y, state)


def test_the_attribute_of_an_old_state_is_still_heeded():
    x, state = momentum(Stiefel(5, 2))
    del state["geometry"]
    state["step"].geometry = "Stiefel, euclidean metric"
    with pytest.raises(ValueError, match="it is for Stiefel"):
        Momentum(Euclidean(5, 2)).step(0.1, x, x, state)


def network(spec):
    layers = [nn.Linear(3, 3), nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(2, 2)]
    layers[4].weight.data /= 10
    return manopt.nn.apply_constraints(nn.Sequential(*layers).double(), spec)


def step(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = (weight.detach() + 1).sin()
    optimizer.step()
    optimizer.zero_grad()


@every_copy
def test_an_optimizer_refuses_the_copied_state_of_a_lost_constraint(how, either_path):
    step(optimizer := RiemannianAdam(network(SPEC)))
    stored, resumed = optimizer.state_dict(), RiemannianAdam(network({}))
    flat = {f"{i}.{k}": a for i, own in stored["state"].items() for k, a in own.items()}
    flat = COPIES[how](flat)
    state = {i: {k: flat[f"{i}.{k}"] for k in own} for i, own in stored["state"].items()}
    resumed.load_state_dict(stored | {"state": state})
    with pytest.raises(ValueError, match="0.weight .* for Stiefel, .* has no constraint"):
        step(resumed)


def resume(model, optimizer, folder, **how):
    weights, state = get_state_dict(model, optimizer)
    dcp.load(loaded := {"model": weights, "optimizer": state}, checkpoint_id=folder, **how)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    step(optimizer)
    return dict(model.state_dict())


def test_a_distributed_checkpoint_resumes_and_shows_a_lost_constraint(tmp_path):
    step(optimizer := RiemannianAdam(model := network(SPEC), 0.02))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    step(optimizer)
    same(resume(twin := network(SPEC), RiemannianAdam(twin), tmp_path), dict(model.state_dict()))
    bare = network({"4.weight": SPEC["4.weight"]})
    with pytest.raises(ValueError, match="0.weight .* has no constraint"):
        resume(bare, RiemannianAdam(bare), tmp_path)


def test_a_distributed_checkpoint_of_an_earlier_release_goes_on(tmp_path):
    fixture = Path(__file__).parent / "fixtures" / "release_9dfff68.pt"
    stored = torch.load(fixture, weights_only=False)["distributed"]
    for name, content in stored["files"].items():
        (tmp_path / name).write_bytes(content.numpy().tobytes())
    optimizer = RiemannianAdam(model := network(SPEC), second_moment="point")
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    close(resume(model, optimizer, tmp_path, planner=planner), dict(stored["next"]))


@pytest.mark.parametrize("scale", [1, 3])
def test_the_momentum_of_torchs_sgd_is_a_plain_vector(scale):
    layer = manopt.nn.orthogonal(nn.Linear(4, 4, bias=False, dtype=F64), scale=scale)
    start, spin = layer.weight.detach().clone(), torch.randn(4, 4, dtype=F64)
    plain = nn.Parameter(start.clone())
    plain.grad = velocity = start @ (spin - spin.T)
    (theirs := torch.optim.SGD([plain], 1e-7, momentum=0.5)).step()
    ours, layer.weight.grad = RiemannianSGD(layer), torch.zeros_like(start)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ours.step()
    close((start - layer.weight.data) / 1e-7, velocity / 2, 1e-5)
