"""Print a table of speeds. A ratio is the peer's time over ours."""

import argparse
import platform
from importlib.metadata import version

import torch

import manopt

from . import (
    accuracy,
    convergence,
    curved_steps,
    evaluations,
    means,
    memory,
    pca_loop,
    scaling,
    single_steps,
    solves,
    startup,
    timing,
    unconstrained,
)

SPEEDS = {
    "S1": lambda key, *rest: pca_loop.run(*rest),
    **dict.fromkeys(single_steps.WORKLOADS | single_steps.SHAPES, single_steps.run),
    **dict.fromkeys(solves.PROBLEMS, solves.run),
    **dict.fromkeys(curved_steps.WORKLOADS, curved_steps.run),
    "M1": lambda key, *rest: means.run(*rest),
    "U": lambda key, *rest: unconstrained.run(*rest),
}
OTHERS = {
    "convergence": "time to a given accuracy",
    "scaling": "time and memory at ten times each size",
    "startup": "import and compilation",
    "memory": "a million steps",
    "evaluations": "the evaluations that solves take",
    "accuracy": "the errors of distances",
}


def lines(table, keys, device, rounds):
    if table == "speed":
        yield timing.HEADER
        for key in keys:
            yield from SPEEDS[key](key, device, rounds)
    elif table in ("convergence", "scaling"):
        module = convergence if table == "convergence" else scaling
        known = [key for key in scaling.LARGER if module is scaling or key[0] == "S"]
        yield module.HEADER
        for key in keys:
            yield from module.run(key, device) if key in known else ()
    elif table in ("accuracy", "evaluations"):
        yield from (accuracy if table == "accuracy" else evaluations).run()
    else:
        yield from (startup if table == "startup" else memory).run(device)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SPEEDS, default=SPEEDS, help="the rows to run")
    tables = parser.add_mutually_exclusive_group()
    for name, what in OTHERS.items():
        tables.add_argument(
            f"--{name}", dest="table", action="store_const", const=name, help=f"measure {what}"
        )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds")
    args = parser.parse_args()
    hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if args.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU and a build of torch with CUDA")
        hardware = torch.cuda.get_device_name(args.device)
    peers = ("torch", "geoopt", "pogo-torch", "pymanopt", "pyriemann")
    manopt.show_config()
    print(f"{hardware}; {', '.join(f'{name} {version(name)}' for name in peers)}\n")
    for line in lines(args.table or "speed", args.only, args.device, args.rounds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
