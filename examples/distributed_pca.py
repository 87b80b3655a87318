"""PCA on data that is split over processes.

    torchrun --nproc-per-node 2 examples/distributed_pca.py

The gradient function sums over all processes, so that each takes the same step.
"""

import argparse
import os

import common  # noqa: F401
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import manopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
)
device = torch.device(parser.parse_args().device)
if "LOCAL_RANK" not in os.environ:
    parser.error("start this example with torchrun")
if device.type == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def total(tensor):
    dist.all_reduce(tensor)
    return tensor


digits = torch.tensor(load_digits().data)
mine = digits[dist.get_rank() :: dist.get_world_size()].to(device)
mine = mine - total(mine.sum(0)) / len(digits)
mine /= total(mine.square().sum()).sqrt()

manifold = manopt.Stiefel(64, 8)
start = manifold.random_point(dtype=torch.float64, device=device)
dist.broadcast(start, src=0)
x, _ = manopt.Momentum(manifold).many_steps(
    1.0, 400, lambda x: total(-2 * mine.T @ (mine @ x)), start
)

explained = total((mine @ x).square().sum()).item()
if dist.get_rank() == 0:
    values = torch.linalg.eigvalsh(torch.cov(digits.T))
    gap = 1 - explained * values.sum() / values[-8:].sum()
    print(f"PCA over {dist.get_world_size()} processes  relative gap to eigh: {abs(gap):.1e}")
dist.destroy_process_group()
