"""How often a solve makes the host wait for an accelerator, counted on the CPU.

The code for accelerators runs on CPU values, so a copy to or from the device goes uncounted. A
solve reads back its history that way once, and the particle swarm sends its random numbers.
"""

from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt.manifolds import _host

HEADER = (
    "| Method | Problem | Iterations | Reads | Reads an iteration | Reads to start and end |\n"
    "| --- | --- | ---: | ---: | ---: | ---: |"
)
METHODS = ("lbfgs", "cg", "gradient-descent", "trust-regions", "nelder-mead", "particle-swarm")
# These return a number, have a shape that depends on values, or check a solver's status.
WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2"),
    *("_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "linalg_matrix_exp"),
}


class Reads(TorchDispatchMode):
    """Within this, `count` grows with every operation for which CUDA would wait."""

    count = 0

    def __enter__(self):
        self.conversions = _Conversions(self).__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.conversions.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masked = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.count += masked or name in WAITING
        return func(*args, **(kwargs or {}))


class _Conversions(TorchFunctionMode):
    """On the CPU these read memory without any operation."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.reads.count += func in (torch.Tensor.tolist, torch.Tensor.numpy)
        return func(*args, **(kwargs or {}))


def problems():
    generator = torch.Generator().manual_seed(0)
    options = {"generator": generator, "dtype": torch.float64}
    weights = torch.linspace(1, 30, 6, dtype=torch.float64).unsqueeze(-1)
    subspaces, rotations = manopt.Grassmann(6, 2), manopt.SpecialOrthogonal(3)
    targets = torch.randn(100, 3, 3, **options)
    return {
        "Grassmann 6 × 2": (
            lambda x: (weights * x * x).sum(),
            subspaces,
            subspaces.random_point(**options),
        ),
        "100 SO(3) fits": (
            lambda x: (x - targets).square().sum((-2, -1)),
            rotations,
            rotations.random_point(100, **options),
        ),
    }


def count(method, problem):
    """The running total of reads after each iteration, and at the end."""
    totals, generator = [], torch.Generator().manual_seed(0)
    with mock.patch.object(_host, "CPU_IS_HOST", False), Reads() as reads:
        manopt.minimize(
            *problem,
            method=method,
            generator=generator,
            callback=lambda *_: totals.append(reads.count),
        )
    return totals, reads.count


def run():
    yield HEADER
    for method in METHODS:
        for title, problem in problems().items():
            totals, total = count(method, problem)
            # The first iteration includes the checks of the input, and the last the Newton test.
            middle, iterations = totals[-2] - totals[0], len(totals)
            cells = [method, title, iterations, total, f"{middle / (iterations - 2):.1f}"]
            yield f"| {' | '.join(map(str, [*cells, total - middle]))} |"
