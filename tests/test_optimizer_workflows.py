"""Everything else that a PyTorch user does keeps working, and keeps the constraints."""

import copy
import io
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import OPTIMIZERS, every_optimizer, loss_of, network, train, trained
from support import F64, close, same
from torch import nn
from torch.optim import lr_scheduler

import manopt
from manopt.optim import RiemannianAdam, RiemannianSGD

ADAM = OPTIMIZERS["adam"]


@every_optimizer
def test_the_reference_run_learns_and_stays_constrained(make, device, either_path):
    model = network().to(device)
    first = loss_of(model).item()
    weights = train(model, make(model), 30)
    assert loss_of(model) < 0.6 * first
    for name, scale in [("0", 1), ("2", 1.5), ("4", 1), ("5", 1)]:
        values = torch.linalg.svdvals(weights[f"{name}.weight"].flatten(1))
        close(values, torch.full_like(values, scale))
    norms = torch.cat([weights["7.weight"].norm(dim=0), weights["8.weight"].norm(dim=1)])
    close(norms, torch.ones_like(norms))


def from_meta(load):
    with torch.device("meta"):
        model = network()
    return load(model, network().state_dict())


def assigned(model, weights):
    model.load_state_dict(weights, assign=True)
    return model


def emptied(model, weights):
    model.to_empty(device="cpu").load_state_dict(weights)
    return model


def saved_whole():
    torch.save(network(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def overwritten_on_conversion():
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        return network().to("cpu", F64)
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)


MODELS = {
    "deepcopy": lambda: copy.deepcopy(network()),
    "shallow copies": lambda: nn.Sequential(*map(copy.copy, network())),
    "pickle": lambda: pickle.loads(pickle.dumps(network())),
    "torch.save": saved_whole,
    "assign": lambda: assigned(network(seed=5), network().state_dict()),
    "meta, assign": lambda: from_meta(assigned),
    "meta, to_empty": lambda: from_meta(emptied),
    "to": overwritten_on_conversion,
}
PARAMETERS = {
    "model": lambda model: model,
    "parameters": lambda model: model.parameters(),
    "named": lambda model: model.named_parameters(),
    "groups": lambda model: [{"params": layer.parameters()} for layer in model],
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("select", PARAMETERS.values(), ids=PARAMETERS)
def test_constraints_survive(build, select):
    model = build()
    close(train(model, ADAM(select(model))), trained(ADAM))


def test_a_constraint_added_or_lifted_after_the_optimizer_was_built():
    layer = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
    optimizer = ADAM(layer.parameters())
    train(layer, optimizer)
    manopt.nn.unit_norm(layer[1])
    close(train(layer, optimizer)["1.weight"].norm(dim=1), torch.ones(3, dtype=F64))
    manopt.nn.unconstrain(layer[1])
    assert (train(layer, optimizer)["1.weight"].norm(dim=1) - 1).abs().max() > 0.01


@every_optimizer
def test_moving_the_model_between_steps(make, device):
    model = network(torch.float32)
    optimizer = make(model)
    train(model, optimizer, 2)
    moved = train(model.to(device, F64), optimizer, 3)
    close({k: v.cpu().float() for k, v in moved.items()}, trained(make, 5, torch.float32), 1e-5)
    assert max(manopt.nn.check(model).values()) < 1e-13


@every_optimizer
def test_a_step_on_the_meta_device(make):
    model = network().to("meta")
    optimizer = make(model)
    train(model, optimizer, 2)
    assert all(a.is_meta for state in optimizer.state.values() for a in state.values())


def test_a_closure_and_hooks():
    model, calls = network(), []
    optimizer = ADAM(model)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        optimizer.zero_grad()
        calls.append(loss := loss_of(model))
        loss.backward()
        return loss

    with torch.no_grad():
        losses = [optimizer.step(closure) for _ in range(5)]
    assert calls == [entry for loss in losses for entry in (loss, "hook")]
    same(model.state_dict(), trained(ADAM))


def test_a_scheduler_sets_both_rate_and_momentum():
    manifold = manopt.Stiefel(4, 2)
    x, state = manifold.random_point(dtype=F64), None
    weight = nn.Parameter(x.clone())
    optimizer = RiemannianAdam([{"params": [weight], "manifold": manifold}])
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=12)
    for weight.grad in torch.randn(10, 4, 2, dtype=F64):
        (options,) = optimizer.param_groups
        x, state = manopt.Adam(manifold, options["betas"], second_moment="element").step(
            options["lr"], x, weight.grad, state
        )
        optimizer.step()
        scheduler.step()
    close(weight.data, x)


def test_a_parameter_without_a_gradient_is_left_alone():
    model = network()
    optimizer, kept = ADAM(model), model[4].weight.detach().clone()
    optimizer.step()
    model[4].weight.requires_grad_(False)
    same(train(model, optimizer)["4.weight"], kept)
    assert model[4].weight not in optimizer.state


def test_a_member_that_leaves_a_stack_does_not_keep_it_alive():
    model = network()
    train(model, optimizer := ADAM(model), 1)
    model[4].weight.requires_grad_(False)
    train(model, optimizer, 1)
    assert optimizer.state[model[4].weight]["exp_avg"].untyped_storage().nbytes() == 7 * 7 * 8


def test_tied_weights_are_stepped_once():
    model = nn.Sequential(
        nn.Linear(3, 3, False), manopt.nn.orthogonal(nn.Linear(3, 3, False))
    ).double()
    model[0].weight = model[1].weight
    model(torch.randn(5, 3, dtype=F64)).exp().sum().backward()
    expected, _ = manopt.GradientDescent(manopt.Stiefel(3, 3)).step(
        0.1, model[0].weight, model[0].weight.grad
    )
    RiemannianSGD(model[0].parameters(), 0.1).step()
    close(model[0].weight.data, expected)


def test_a_step_between_forward_and_backward_is_noticed_by_autograd():
    model = network()
    train(model, optimizer := ADAM([model[4].weight, model[5].weight]), 1)
    loss = loss_of(model)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_copying_model_and_optimizer_together(make, clone):
    def build():
        model = network()
        model[8].bias.data = torch.tensor([0.6, 0.8, 0], dtype=F64)
        *rest, last = model.parameters()
        return model, make([{"params": rest}, {"params": [last], "manifold": manopt.Sphere(3)}])

    train(*(both := build()), 2)
    same(train(*clone(both), 3), train(*build(), 5))


@every_optimizer
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_resuming_is_bit_for_bit(make, kind):
    model = network(kind)
    torch.save(
        (train(model, optimizer := make(model), 3), optimizer.state_dict()), file := io.BytesIO()
    )
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    kept = copy.deepcopy(state["state"])
    model = network(kind, seed=3)
    train(model, optimizer := make(model), 1)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    same(train(model, optimizer, 4), trained(make, 7, kind))
    same(state["state"], kept)


@pytest.mark.slow
def test_resuming_in_a_fresh_process_and_loading_without_the_library(tmp_path):
    model = network(torch.bfloat16)
    torch.save(
        (train(model, optimizer := ADAM(model), 3), optimizer.state_dict()), tmp_path / "run.pt"
    )
    program = """
import sys, torch
weights, state = torch.load(sys.argv[1], weights_only=True)
assert "manopt" not in sys.modules
from networks import OPTIMIZERS, network, train
model = network(torch.bfloat16, seed=9)
optimizer = OPTIMIZERS["adam"](model.parameters())
model.load_state_dict(weights)
optimizer.load_state_dict(state)
torch.save(train(model, optimizer, 4), sys.argv[1])
"""
    subprocess.run(
        [sys.executable, "-c", program, tmp_path / "run.pt"], cwd=Path(__file__).parent, check=True
    )
    same(torch.load(tmp_path / "run.pt"), train(model, optimizer, 4))


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        (torch.optim.Adam, RiemannianAdam, {}),
        (torch.optim.SGD, RiemannianSGD, {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_torchs_own_state_loads_for_unconstrained_parameters(theirs, ours, options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
    train(model, optimizer := theirs(model.parameters(), **options))
    twin = copy.deepcopy(model)
    (successor := ours(twin)).load_state_dict(optimizer.state_dict())
    close(train(twin, successor), train(model, optimizer))


def test_state_of_another_optimizer_or_constraint_is_refused():
    model = network()
    train(model, optimizer := ADAM(model))
    with pytest.raises(ValueError, match="another optimizer"):
        RiemannianSGD(model).load_state_dict(optimizer.state_dict())
    forgetful = ADAM(manopt.nn.unconstrain(model[0]) and model)
    forgetful.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="state of 0.weight belongs to another"):
        train(model, forgetful)


def test_the_stored_format_still_loads():
    # Written after one step at rate 0.5 from the weight [[1, 0]] with the gradient [[0, 2]].
    layer = manopt.nn.unit_norm(nn.Linear(2, 1, bias=False))
    layer.weight.data, layer.weight.grad = torch.tensor([[1.0, 0]]), torch.zeros(1, 2)
    optimizer = RiemannianAdam(layer)
    optimizer.load_state_dict(torch.load(Path(__file__).parent / "fixtures" / "adam_state_v1.pt"))
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg_sq"].item() == pytest.approx(0.004 * 0.999)
    assert layer.weight[0, 1] < -0.2


@every_optimizer
def test_the_step_that_only_creates_state_is_harmless(make):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = network()
    optimizer, weights = make(model), copy.deepcopy(model.state_dict())
    for weight in model.parameters():
        nn.init.constant_(weight, math.nan if weight.ndim > 1 else 7)
    assert get_optimizer_state_dict(model, optimizer)["state"].keys() == weights.keys()
    model.load_state_dict(weights)
    same(train(model, optimizer), trained(make))


@every_optimizer
@pytest.mark.parametrize("kind", [torch.float32, torch.float16])
def test_autocast_with_a_scaler_that_overflows(make, kind, device, either_path):
    model = network(kind).to(device)
    optimizer, first = make(model), loss_of(model).item()
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24)
    for _ in range(50):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(model).float()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.check()
    assert scaler.get_scale() < 2.0**24
    assert loss_of(model) < 0.6 * first
    assert max(manopt.nn.check(model).values()) < 20 * torch.finfo(kind).eps


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_does_not_change_the_step(unscale_first):
    model = network(torch.float32)
    optimizer, scaler = OPTIMIZERS["sgd"](model), torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(loss_of(model)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    same(model.state_dict(), trained(OPTIMIZERS["sgd"], 1, torch.float32))


@pytest.mark.slow
def test_compiling_the_model_and_the_step(compiler):
    model = network()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    optimizer = ADAM(compiled.parameters())
    train(compiled, optimizer, step=torch.compile(optimizer.step, backend="aot_eager"))
    close(model.state_dict(), trained(ADAM))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("adam", F64), ("sgd", torch.bfloat16)])
def test_the_compile_option(name, kind, device, compiler):
    def run(compile):
        model = network(kind).to(device)
        optimizer = OPTIMIZERS[name](model, compile=compile)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)
        train(model, optimizer, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(3):
                scheduler.step()
                train(model, optimizer, 1)
        return model.state_dict()

    close(run(True), run(False), 1e-12 if kind == F64 else 0.02)
