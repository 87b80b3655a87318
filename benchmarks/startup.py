"""The cost of importing, and of compiling with an empty cache and in a second process."""

import os
import statistics
import subprocess
import sys
import tempfile

TIMED = (
    "import time, torch\n{}\nbegan = time.perf_counter()\n{}\nprint(time.perf_counter() - began)"
)
STEP = """
import manopt
M = manopt.{}
x = torch.nn.Parameter(M.random_point(100_000, device=device))
x.grad = torch.randn_like(x)
optimizer = manopt.optim.RiemannianAdam([dict(params=[x], manifold=M)], compile=True)
"""
LOOP = """
import manopt
M, a = manopt.Stiefel(64, 8), torch.randn(64, 64, device=device)
arguments = 0.03, 20, manopt.gradient(lambda x: (x * (a @ x)).sum()), M.random_point(device=device)
"""
JOBS = {
    "torch alone, compiling `x + 1`": (
        "",
        "torch.compile(lambda x: x + 1)(torch.ones(99, device=device))",
    ),
    "S1 with `manopt.gradient`": (LOOP, "manopt.Adam(M).many_steps(*arguments, compile=True)"),
    "SPD(3), a batch in an optimizer": (STEP.format("SPD(3)"), "optimizer.step()"),
}


def seconds(setup, statement, **environment):
    command = [sys.executable, "-W", "error::UserWarning", "-c", TIMED.format(setup, statement)]
    return float(subprocess.check_output(command, env={**os.environ, **environment}))


def run(device):
    with tempfile.TemporaryDirectory() as cache:  # With bytecode, as an installed package has.
        bytecode = {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        importing = statistics.median(seconds("", "import manopt", **bytecode) for _ in range(5))
    yield f"`import manopt` adds {importing:.2f} s to `import torch`.\n"
    yield "| First call | Empty cache | After any other compilation | In a later process |"
    yield "| --- | ---: | ---: | ---: |"

    def compiled(job, cache):
        # torch keeps its precompiled headers in the temporary folder, whatever the cache.
        setup = f"device = {str(device)!r}\n{job[0]}"
        wait = "" if device.type == "cpu" else "\ntorch.accelerator.synchronize(device)"
        return seconds(setup + wait, job[1] + wait, TMPDIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)

    with tempfile.TemporaryDirectory() as shared:
        for name, job in JOBS.items():
            with tempfile.TemporaryDirectory() as empty:
                cold = compiled(job, empty if name.startswith("S") else shared)
            used = f"{compiled(job, shared):.1f} s" if name.startswith("S") else ""
            yield f"| {name} | {cold:.1f} s | {used} | {compiled(job, shared):.1f} s |"
