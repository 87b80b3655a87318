"""Blocks under FSDP2 and DDP. The test runs this file in two gloo processes on loopback."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from support import close
from test_distributed import ENV
from torch import nn

from manopt.nn import apply_constraints, check, clip_grad_norm_, constraints
from manopt.optim import RiemannianAdam, RiemannianMuon

# The shards part the middle block of the first weight.
WHOLE = {
    "0.weight": {"type": "orthogonal", "blocks": 3},
    "1.weight": {"type": "orthogonal", "batch_dims": 1, "blocks": 2},
}
PARTLY = {name: entry | {"which": [1]} for name, entry in WHOLE.items()}


@pytest.mark.slow
def test_two_processes(tmp_path):
    commands = [[sys.executable, __file__, str(rank), tmp_path] for rank in (0, 1)]
    workers = [subprocess.Popen(command, env=ENV) for command in commands]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Conv1d(4, 3, 5)).double()


def train(model, optimizer, rows=slice(None)):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(32.0).double().view(2, 4, 4).sin()[rows]).exp().mean().backward()
        clip_grad_norm_(model, 0.1)
        optimizer.step()
    assert max(check(model).values()) < 1e-13
    return [w.full_tensor() if hasattr(w, "full_tensor") else w.clone() for w in model.parameters()]


def work(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    store, mine = f"file://{folder}/store", slice(rank, rank + 1)
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    cases = [(WHOLE, RiemannianAdam), (PARTLY, RiemannianAdam), (PARTLY, RiemannianMuon)]
    for i, (spec, make) in enumerate(cases):
        single = apply_constraints(network(), spec)
        optimizer = make(single, 0.05)
        first, second = train(single, optimizer), train(single, optimizer)

        model = nn.parallel.DistributedDataParallel(apply_constraints(network(), spec))
        assert constraints(model) == spec
        close(train(model, make(model, 0.05), mine), first, 1e-10)

        model, resumed = (apply_constraints(fully_shard(network(), mesh=mesh), spec) for _ in "ab")
        assert constraints(model) == spec
        close(train(model, optimizer := make(model, 0.05), mine), first, 1e-10)
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=f"{folder}/{i}")
        weights, state = get_state_dict(resumed, optimizer := make(resumed, 0.05))
        dcp.load({0: weights, 1: state}, checkpoint_id=f"{folder}/{i}")
        set_state_dict(resumed, optimizer, model_state_dict=weights, optim_state_dict=state)
        close(train(resumed, optimizer, mine), second, 1e-10)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
