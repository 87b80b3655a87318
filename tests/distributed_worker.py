"""Run by `test_distributed.py` in each of two processes. Each case asserts against one process."""

import functools
import itertools
import math
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from networks import OPTIMIZERS, loss_of, network, train, trained
from rules import RULES, Shampoo
from support import close, same
from test_torch_optimizers import RULES as TORCHS
from test_torch_optimizers import descend, polar, procrustes
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import manopt
from manopt.manifolds import _host

case, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
MINE = slice(8 * rank, 8 * rank + 8)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in (model[2], model[7], model):
        fully_shard(layer, mesh=mesh)
    return model


def gathered(weights):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights.items()}


def ddp():
    for make in OPTIMIZERS.values():
        model = network()
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        train(wrapped, make(wrapped.parameters()), rows=MINE)
        close(model.state_dict(), trained(make))


def fsdp():
    for make in OPTIMIZERS.values():
        model = shard(network())
        close(gathered(train(model, make(model.parameters()), rows=MINE)), trained(make))
        assert len(manopt.nn.check(model)) == 6
        assert max(manopt.nn.check(model).values()) < 1e-13


def torchs_optimizers():
    """Each process has half of the data of a problem whose optimum is known."""
    for name in ("SGD", "Adam, coupled decay", "AdamW, fused", "RMSprop", "Lion"):
        for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
            frame, _, a = procrustes(0, (7, 3))
            layers = [torch.nn.Linear(3, 7, False).double() for _ in range(2)]
            for layer in layers:
                layer.weight.data.copy_(frame.w)
            model = Summed([manopt.nn.orthogonal(layers[0]), manopt.nn.unit_norm(layers[1])])
            mesh = {"mesh": init_device_mesh("cpu", (2,))} if wrap is fully_shard else {}
            wrapped, mine = wrap(model, **mesh), a + (2 * rank - 1) * a.cos()

            def loss(wrapped=wrapped, mine=mine):
                return -(wrapped(torch.eye(3, dtype=mine.dtype)) * mine.T).sum()

            descend(TORCHS[name](wrapped.parameters()), loss)
            expected = {"0.weight": polar(a), "1.weight": torch.nn.functional.normalize(a)}
            close(gathered(model.state_dict()), expected, 5e-5)


class Summed(torch.nn.ModuleList):
    def forward(self, x):
        return sum(layer(x) for layer in self)


def torchs_optimizer_checkpoints_and_refuses():
    def make(model):
        return torch.optim.Adam(model.parameters(), 0.02, weight_decay=0.1)

    model = shard(network())
    train(model, optimizer := make(model), 3, MINE)
    dcp.save(state_of(model, optimizer), checkpoint_id=f"{folder}/saved")
    with torch.device("meta"):
        model = network()
    optimizer = load(shard(model).to_empty(device="cpu"), make, f"{folder}/saved")
    close(before := gathered(train(model, optimizer, 3, MINE)), trained(make, 6))
    if rank == 1:
        model[8].weight.grad.to_local()[0] = math.nan
    with pytest.raises(manopt.NonFiniteError):
        optimizer.step()
    same(gathered(model.state_dict()), before)


def langevin():
    def make(params, seed=None):
        return manopt.optim.RiemannianLangevin(params, temperature=0.1, momentum=0.5, seed=seed)

    model = network()
    torch.manual_seed(rank)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    train(wrapped, make(wrapped.parameters()), rows=MINE)
    replicas = [None, None]
    dist.all_gather_object(replicas, model.state_dict())
    same(*replicas)

    seeded, model = functools.partial(make, seed=3), shard(network())
    close(gathered(train(model, seeded(model.parameters()), rows=MINE)), trained(seeded))


def fsdp_from_meta():
    with torch.device("meta"):
        model = network()
    shard(model).to_empty(device="cpu")
    for weight in model.parameters():
        weight.detach().to_local().normal_()
    optimizer = OPTIMIZERS["adam"](model)
    with pytest.raises(ValueError, match="0.weight is not on Stiefel"):
        train(model, optimizer, rows=MINE)
    train(manopt.nn.project_(model), optimizer, rows=MINE)
    assert max(manopt.nn.check(model).values()) < 1e-13


def fsdp_clipping_and_nan():
    single, model = network(), shard(network())
    loss_of(single).backward()
    loss_of(model, MINE).backward()
    close(manopt.nn.clip_grad_norm_(model, 0.01), manopt.nn.clip_grad_norm_(single, 0.01))
    head = shard(network().append(torch.nn.Linear(3, 1).double()))  # One shard is empty.
    loss_of(head, MINE).backward()
    assert manopt.nn.clip_grad_norm_(head, 1.0, math.inf) > 0
    grads = [{k: w.grad for k, w in m.named_parameters()} for m in (model, single)]
    close(gathered(grads[0]), grads[1])
    if rank == 1:
        model[8].weight.grad.to_local()[0] = math.nan
    with pytest.raises(manopt.NonFiniteError):
        OPTIMIZERS["adam"](model).step()
    same(gathered(model.state_dict()), single.state_dict())


def fsdp_own_rules():
    for rule in RULES:
        make = functools.partial(manopt.optim.RiemannianOptimizer, rule=rule, lr=0.01)
        model = shard(network())
        close(gathered(train(model, make(model.parameters()), rows=MINE)), trained(make), 1e-10)


def fsdp_rules_that_differ_by_process():
    class Noisy(manopt.Stepper):
        def direction(self, g, state, context):
            return g + torch.randn_like(g), {}

    class Fussy(manopt.Stepper):
        @manopt.steppers.declare(pointwise=True)
        def direction(self, g, state, context):
            if rank == 1:
                raise ValueError("not here")
            return g, {}

    model = shard(network())
    torch.manual_seed(rank)
    before = gathered(train(model, manopt.optim.RiemannianOptimizer(model, Noisy, 0.05)))
    assert max(manopt.nn.check(model).values()) < 1e-13
    with pytest.raises((RuntimeError, ValueError), match=["another process", "not here"][rank]):
        train(model, manopt.optim.RiemannianOptimizer(model, Fussy))
    same(gathered(model.state_dict()), before)


def fsdp_held_row():
    """One process holds a row at the rim; a frame that both must gather comes after it."""
    for nonfinite, looks in itertools.product(("raise", "skip"), (True, False)):
        _host.CPU_IS_HOST, ends = looks, []
        for sharded in (True, False):
            torch.manual_seed(0)
            table = torch.nn.Embedding.from_pretrained(torch.tensor([[0, 0.5], [0.999, 0]]), False)
            manopt.nn.constrain(table, "weight", manopt.PoincareBall(2))
            model = torch.nn.Sequential(table, manopt.nn.orthogonal(torch.nn.Linear(2, 4)))
            if sharded:
                fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            optimizer = manopt.optim.RiemannianSGD(model, 1.0, 0.5, nonfinite=nonfinite)
            model(torch.arange(2)).sum().backward()
            grad = table.weight.grad.to_local() if sharded else table.weight.grad
            if rank == 1 or not sharded:
                grad[-1] = torch.tensor([-1e9, 0])
            told = pytest.raises(manopt.NonFiniteError) if nonfinite == "raise" else pytest.warns()
            with told:
                (optimizer.step(), optimizer.check())
            assert optimizer.skipped == (nonfinite == "skip")
            state = optimizer.state_dict()["state"]
            ends.append([gathered(a) for a in (model.state_dict(), *state.values())])
        close(*ends, 1e-6)
        same(ends[0][0]["0.weight"][1], torch.tensor([0.999, 0]))


def checkpoint():
    shampoo = functools.partial(manopt.optim.RiemannianOptimizer, rule=Shampoo)
    adam = OPTIMIZERS["adam"]
    for make, kind in [(shampoo, torch.float32), (adam, torch.float64), (adam, torch.bfloat16)]:
        path, model = f"{folder}/{kind}", shard(network(kind))
        train(model, optimizer := make(model), 3, MINE)
        dcp.save(state_of(model, optimizer), checkpoint_id=path)
        expected = gathered(train(model, optimizer, 3, MINE))

        with torch.device("meta"):
            model = network(kind)
        optimizer = load(shard(model).to_empty(device="cpu"), make, path)
        same(gathered(train(model, optimizer, 3, MINE)), expected)

    # Written by two processes in shards, and read whole by each.
    optimizer = load(model := network(seed=4), make, f"{folder}/{torch.float64}")
    close(train(model, optimizer, 3), trained(make, 6))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(model, make, path):
    optimizer = make(model)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return optimizer


globals()[case]()
dist.barrier()
dist.destroy_process_group()
