"""Time and peak memory at each workload's size and at ten times its entries, in fresh processes."""

import ctypes
import dataclasses
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import manopt

from . import single_steps, timing

HEADER = (
    "| Workload | Ten times as large | Arithmetic | Time | Memory | Time there | Memory there |\n"
    "| --- | --- | ---: | ---: | ---: | ---: | ---: |"
)
# The larger size, and the growth of the arithmetic in a step or iteration.
LARGER = {
    "S1": ("640 × 8", 10),
    "S2": ("40,960 × 64", 10),
    "S3": ("1,620 × 1,620", 32),
    "S4": ("2,560 parameters", 10),
    "S5": ("1,000,000 points", 10),
    "S6": ("1,000,000 points", 10),
    "T1": ("640 × 8", 10),
    "T2": ("3,162 × 3,162", 10),
    "T3": ("100,000 fits", 10),
}


def run(key, device):
    spawn, results = multiprocessing.get_context("spawn"), []
    for large in (False, True):
        with ProcessPoolExecutor(1, spawn) as pool:
            results.append(pool.submit(_measure, key, large, device).result())
    (seconds, megabytes), (more_seconds, more_megabytes) = results
    cells = [key, LARGER[key][0], f"× {LARGER[key][1]}", f"× {more_seconds / seconds:.1f}"]
    cells += [f"× {more_megabytes / megabytes:.1f}" if megabytes > 2 else ""]
    yield f"| {' | '.join(cells)} | {timing.duration(more_seconds)} | {more_megabytes:.0f} MB |"


def _measure(key, large, device):
    """Seconds a step or iteration, and the memory that it takes beyond its input."""
    torch.manual_seed(0)
    _job(key if key[0] == "T" or key == "S1" else "S4", None, device)()  # Loads what is lazy.
    job, times = _job(key, large, device), []
    timing.wait(device)
    before = _peak(device, reset=True)
    for _ in range(3 if key[0] == "T" else 7):
        began = time.perf_counter()
        steps = job()
        timing.wait(device)
        times.append((time.perf_counter() - began) / steps)
    return statistics.median(times), _peak(device) - before


def _job(key, large, device):
    """A callable that works and returns its count of steps; `large=None` gives a small one."""
    if key == "S1":
        manifold = manopt.Stiefel(640 if large else 64, 8)
        x, scales = manifold.random_point(device=device), torch.rand(manifold.n, 1, device=device)
        stepper = manopt.Adam(manifold)
        return lambda: int(stepper.many_steps(0.03, 200, scales.mul, x)[1]["step"])
    if key[0] == "T":
        return _solve(key, large, device)
    work = single_steps.WORKLOADS[key]
    if large is not False:
        change = {
            "S2": {"manifold": manopt.Stiefel(40_960, 64)},
            "S3": {"manifold": manopt.Stiefel(1620, 1620)},
            "S4": {"parameters": 2560 if large else 2},
        }
        work = dataclasses.replace(work, **change.get(key, {"batch": (1_000_000,)}))
    # One point repeated, since drawing many would set the peak.
    starts = work.manifold.random_point(device=device).expand(
        work.parameters, *work.batch, *work.manifold.shape
    )
    parameters, optimizer = single_steps.ours(work.manifold, starts, single_steps.LR, False)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return lambda: optimizer.step() or 1


def _solve(key, large, device):
    options = {"dtype": torch.float64, "device": device}
    if key == "T3":
        manifold = manopt.SpecialOrthogonal(3)
        data = torch.randn({None: 5, False: 10_000, True: 100_000}[large], 3, 3, **options)
        start = manifold.identity(len(data), **options)
        cost = lambda x: (x - data).square().sum((-2, -1))  # noqa: E731
    elif key == "T1":  # A diagonal matrix, so that the solver's own work is what grows.
        manifold = manopt.Grassmann(640 if large else 64, 8)
        start, data = manifold.random_point(**options), torch.rand(manifold.n, 1, **options)
        cost = lambda x: (data * x * x).sum()  # noqa: E731
    else:
        manifold = manopt.Grassmann({None: 20, False: 1000, True: 3162}[large], 10)
        start, data = (
            manifold.random_point(**options),
            torch.randn(manifold.n, manifold.n, **options),
        )
        cost = lambda x: (x * (data @ x)).sum()  # noqa: E731
    return lambda: int(manopt.minimize(cost, manifold, start, max_iterations=25).iterations.max())


def _peak(device, reset=False):
    """In megabytes. On the CPU this needs Linux and glibc."""
    if device.type == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.max_memory_allocated(device) / 2**20
    if reset:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would come for free.
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
