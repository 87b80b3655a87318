"""Two real gloo processes on loopback, against the result of one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "fsdp",
        "fsdp_from_meta",
        "fsdp_clipping_and_nan",
        "fsdp_own_rules",
        "fsdp_rules_that_differ_by_process",
        "fsdp_held_row",
        "checkpoint",
        "torchs_optimizers",
        "torchs_optimizer_checkpoints_and_refuses",
        "langevin",
    ],
)
def test_two_processes(case, tmp_path):
    command = [sys.executable, HERE / "distributed_worker.py", case]
    workers = [subprocess.Popen([*command, str(rank), tmp_path], env=ENV) for rank in (0, 1)]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_the_torchrun_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, HERE.parent / "examples" / "distributed_pca.py", "--device", "cpu"]
    output = subprocess.check_output(command, env=ENV, text=True, timeout=200)
    assert "2 processes" in output
    assert float(re.search(r"gap to eigh: (\S+)", output)[1]) < 1e-8
