import os
import re

import hypothesis
import pytest
import torch

from manopt._kernels import _library
from manopt.manifolds import _host

hypothesis.settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

PEERS = ("geoopt", "pymanopt", "pyriemann", "nbclient", "sklearn", "matplotlib", "pandas", "build")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU may lack the peers and have no network; the other files still run."""
    report = yield
    missing = report.failed and re.search(r"No module named '(\w+)", str(report.longrepr))
    if missing and missing[1] in PEERS and torch.cuda.is_available():
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def blind(monkeypatch):
    """Run the code for accelerators, which may read no value within a step, on the CPU."""
    monkeypatch.setattr(_host, "CPU_IS_HOST", False)


@pytest.fixture
def plain(monkeypatch):
    """Switch the native kernels off."""
    monkeypatch.setattr(_library, "active", None)


@pytest.fixture(params=["host", "blind"])
def either_path(request):
    if request.param == "blind":
        request.getfixturevalue("blind")
    return request.param


@pytest.fixture
def process_group(tmp_path):
    """One that has this process alone."""
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def compiler():
    """Keep one test's compiled code from counting against the next."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()
