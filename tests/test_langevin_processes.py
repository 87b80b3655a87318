"""Which of several processes share the noise of `RiemannianLangevin`. Run as a file, it is one."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from manopt.optim import RiemannianLangevin

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def shared(start, gradient, torch_seed):
    """Whether each of the other two processes drew the noise of the last."""
    torch.manual_seed(torch_seed)
    weight = torch.nn.Parameter(torch.full((50,), start, dtype=torch.float64))
    weight.grad = torch.full_like(weight, gradient)
    replica = torch.nn.Parameter(torch.ones(3))
    replica.grad = torch.ones(3)
    RiemannianLangevin([weight, replica], lr=0.5).step()
    noises, replicas = [None] * 3, [None] * 3
    dist.all_gather_object(replicas, replica.detach())
    assert all(torch.equal(other, replica) for other in replicas)
    dist.all_gather_object(noises, weight.detach() - start + 0.5 * gradient)
    return [torch.allclose(noise, noises[2]) for noise in noises[:2]]


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 3, rank)
    sign = 1.0 if rank else -1.0
    for torch_seed in (0, rank):
        assert shared(1.0, 1 + 1e-7 * rank, torch_seed) == [True, True]
        assert shared(float(rank), 0.0, torch_seed) == [False, False]
        assert shared(0.0, float(rank), torch_seed) == [False, False]
        assert shared(sign, sign, torch_seed) == [False, True]
    dist.destroy_process_group()


@pytest.mark.slow
def test_only_replicas_share_their_noise(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), tmp_path] for rank in range(3)]
    workers = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
