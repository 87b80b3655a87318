"""Print a table of speeds. A ratio is the peer's time over ours."""

import argparse
import functools
import importlib
import os
import platform
import sys
import threading
import traceback
from pathlib import Path

import torch

import manopt

from . import curved_steps, peers, scaling, single_steps, timing

# The module of each row. It is imported when its turn comes, since it may need a missing package.
SPEEDS = {
    "S1": "pca_loop",
    **dict.fromkeys(single_steps.WORKLOADS | single_steps.SHAPES, "single_steps"),
    **dict.fromkeys(("T1", "T2", "T3"), "solves"),
    **dict.fromkeys(("L1", "L2", "L3"), "least_squares"),
    **dict.fromkeys(curved_steps.WORKLOADS, "curved_steps"),
    "H1": "hyperbolic_layers",
    "N2": "spd_layers",
    "K1": "constraints",
    "M1": "means",
    "U": "unconstrained",
}
OTHERS = {
    "convergence": "time to a given accuracy",
    "scaling": "time and memory at ten times each size",
    "small_solves": "small solves beside pymanopt, SciPy and scikit-learn",
    "sampling": "effective samples a second",
    "torch_optimizers": "constrained weights under torch's AdamW",
    "startup": "import and compilation",
    "memory": "a million steps",
    "evaluations": "the evaluations that solves take",
    "accuracy": "the errors of distances",
    "dispatches": "the operations of an optimizer's step on an accelerator",
    "host_reads": "how often solves would wait for an accelerator",
}
ON_THE_CPU = ("small_solves", "evaluations", "accuracy", "dispatches", "host_reads")
ACCELERATOR_SECONDS = 180


def module(name):
    return importlib.import_module(f".{name}", __package__)


def default_rows(device):
    """An accelerator gets none that wait for a slow peer, and those that compile come last."""
    if device.type == "cpu":
        return list(SPEEDS)
    compiling = ["S6", "S5", "S1"]
    return [key for key in SPEEDS if key[0] not in "TLK" and key not in compiling] + compiling


def jobs(table, keys, device, rounds, data=None):
    """The header of a table, and by name a function that gives each part's lines."""

    def part(name, *arguments):
        return lambda: module(name).run(*arguments)

    def files(key):
        return [data] * (key[0] == "L")

    if table == "speed":
        alone = ("S1", "H1", "N2", "K1", "M1", "U")
        return timing.HEADER, {
            key: part(SPEEDS[key], *[key] * (key not in alone), device, rounds, *files(key))
            for key in keys
        }
    if table in ("convergence", "scaling"):
        known = [key for key in scaling.LARGER if table == "scaling" or key[0] == "S"]
        return module(table).HEADER, {key: part(table, key, device) for key in keys if key in known}
    if table == "small_solves":
        groups = module(table).GROUPS
        return module(table).HEADER, {group: part(table, group, rounds) for group in groups}
    return None, {table: part(table) if table in ON_THE_CPU else part(table, device)}


def print_parts(parts, seconds):
    """Print every part that runs, then why any did not. Returns whether none failed or was cut."""
    left, notes, sound = list(parts), [], True
    say = functools.partial(print, flush=True)

    def give_up():
        say("", *notes, f"Stopped after {seconds:g} s, without {', '.join(left)}.", sep="\n")
        os._exit(1)  # No exception interrupts a compiler, or a wait for the device.

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    if seconds:
        timer.start()
    for name, lines in parts.items():
        try:
            for line in lines():
                say(line)
        except ModuleNotFoundError as error:
            notes.append(f"{name} needs {error.name.partition('.')[0]}, which is not installed.")
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            notes.append(f"{name} failed: {error}")
            sound = False
        left.remove(name)
    timer.cancel()
    if notes:
        say("", *notes, sep="\n")
    return sound


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SPEEDS, help="the rows to run")
    tables = parser.add_mutually_exclusive_group()
    for name, what in OTHERS.items():
        flag = f"--{name.replace('_', '-')}"
        tables.add_argument(
            flag, dest="table", action="store_const", const=name, help=f"measure {what}"
        )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--data", type=Path, help="a folder with sphere2500.g2o and problem-49-7776-pre.txt"
    )
    parser.add_argument("--rounds", type=int, help="timed rounds: 9, or 3 on an accelerator")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"stop after this long, or with 0 never: {ACCELERATOR_SECONDS} on an accelerator",
    )
    args = parser.parse_args()
    device, on_cpu = args.device, args.device.type == "cpu"
    if args.table in ON_THE_CPU and not on_cpu:
        parser.error("this table is the CPU's, and takes no other --device")
    hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU and a build of torch with CUDA")
        hardware = torch.cuda.get_device_name(device)
    manopt.show_config()
    print(f"{hardware}; {peers.versions()}\n")
    keys = args.only or (list(SPEEDS) if args.table else default_rows(device))
    rounds = args.rounds or (9 if on_cpu else 3)
    header, parts = jobs(args.table or "speed", keys, device, rounds, args.data)
    if header:
        print(header, flush=True)
    seconds = (0 if on_cpu else ACCELERATOR_SECONDS) if args.seconds is None else args.seconds
    sys.exit(0 if print_parts(parts, seconds) else 1)


if __name__ == "__main__":
    main()
