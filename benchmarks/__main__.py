"""Print the table of speeds. A ratio is the peer's time over ours."""

import argparse
import platform
from importlib.metadata import version

import torch

from . import (
    accuracy,
    curved_steps,
    means,
    memory,
    pca_loop,
    single_steps,
    solves,
    timing,
    unconstrained,
)

SPEEDS = ["S1", *single_steps.WORKLOADS, "U", *curved_steps.WORKLOADS, "M1", *solves.PROBLEMS]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SPEEDS, default=SPEEDS, help="the rows to run")
parser.add_argument("--memory", action="store_true", help="measure a million steps instead")
parser.add_argument("--accuracy", action="store_true", help="measure distances' errors instead")
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--rounds", type=int, default=9, help="timed rounds; a third for solves")
args = parser.parse_args()
device = args.device
if device.type == "cuda" and not torch.cuda.is_available():
    parser.error("--device cuda needs a GPU and a build of torch with CUDA")

hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
if device.type == "cuda":
    hardware = torch.cuda.get_device_name(device)
versions = (f"{name} {version(name)}" for name in ("torch", "geoopt", "pogo-torch", "pymanopt"))
print(f"{hardware}; {', '.join(versions)}\n")
if args.memory:
    for line in memory.run(device):
        print(line, flush=True)
elif args.accuracy:
    print(*accuracy.run(), sep="\n")
else:
    print(timing.HEADER)
    for key in args.only:
        if key == "S1":
            rows = pca_loop.run(device, args.rounds)
        elif key in solves.PROBLEMS:
            rows = solves.run(key, device, (args.rounds + 2) // 3)
        elif key in curved_steps.WORKLOADS:
            rows = curved_steps.run(key, device, args.rounds)
        elif key == "M1":
            rows = means.run(device, args.rounds)
        elif key == "U":
            rows = unconstrained.run(device, args.rounds)
        else:
            rows = single_steps.run(key, device, args.rounds)
        print(*rows, sep="\n", flush=True)
