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
from manopt.optim import RiemannianAdam

SPEC = {
    "0.weight": {"type": "orthogonal", "blocks": 3},  # The shards part the middle block.
    "1.weight": {"type": "orthogonal", "batch_dims": 1, "blocks": 2},
}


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


def trained(model):
    optimizer = RiemannianAdam(model, 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(16.0).double().view(1, 4, 4).sin()).exp().sum().backward()
        clip_grad_norm_(model, 0.5)
        optimizer.step()
    assert max(check(model).values()) < 1e-13
    return [w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters()]


def work(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    mesh, expected = init_device_mesh("cpu", (2,)), trained(apply_constraints(network(), SPEC))
    model = apply_constraints(fully_shard(network(), mesh=mesh), SPEC)
    assert constraints(model) == SPEC
    close(trained(model), expected, 1e-11)

    spec = {"0.weight": {"type": "orthogonal", "blocks": 3, "which": [0, 1]}}
    expected = trained(apply_constraints(network(), spec))
    with pytest.raises(ValueError, match=r"0\.weight is sharded.*ignored_params"):
        RiemannianAdam(fully_shard(apply_constraints(network(), spec), mesh=mesh))
    model = apply_constraints(network(), spec)
    close(trained(fully_shard(model, mesh=mesh, ignored_params={model[0].weight})), expected, 1e-11)
    model = nn.parallel.DistributedDataParallel(apply_constraints(network(), spec))
    assert constraints(model) == spec
    close(trained(model), expected, 1e-11)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
