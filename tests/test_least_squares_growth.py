"""The memory and the work of `least_squares` grow in proportion to its problem."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import F64, close
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from manopt import Euclidean, Residuals, least_squares
from manopt.solvers.squares import _inverse, _jacobian, _marginals


class Largest(TorchFunctionMode):
    """Refuses to let a tensor of more than so many bytes be returned."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_contiguous():
            assert result.numel() * result.itemsize <= self.most
        return result


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.exp()

    @staticmethod
    @once_differentiable
    def backward(ctx, seed):
        return seed * ctx.saved_tensors[0].exp()


class ExpInNumPy(Exp):
    @staticmethod
    def backward(ctx, seed):
        return torch.from_numpy(seed.detach().numpy() * ctx.saved_tensors[0].detach().exp().numpy())


@pytest.mark.parametrize("function", [Exp, ExpInNumPy])
@pytest.mark.parametrize("count", [20, 65_536])
def test_residuals_that_are_differentiable_only_once(function, count):
    t, start = torch.linspace(0, 4, count, dtype=F64), torch.ones(2, dtype=F64)
    y = 3 * (-0.7 * t).exp() + 0.01 * torch.randn_like(t)
    with Largest(32 * 8 * count):
        result = least_squares(lambda b: b[0] * function.apply(-b[1] * t) - y, Euclidean(2), start)
    expected = least_squares(lambda b: b[0] * (-b[1] * t).exp() - y, Euclidean(2), start)
    assert result.success
    close(result.x, expected.x, 1e-8)
    close(result.covariance(), expected.covariance(), 0, 1e-6)


@pytest.mark.parametrize("count", [20, 2000])
def test_a_small_jacobian_takes_one_batched_pass(count):
    a, y = torch.randn(count, 6, dtype=F64), torch.randn(count, dtype=F64)
    with mock.patch.object(_jacobian, "_passes", wraps=_jacobian._passes) as passes:
        result = least_squares(lambda b: a @ b - y, Euclidean(6), a[0])
    close(result.x, a.pinverse() @ y, 1e-9)
    assert {len(call.args[1]) for call in passes.call_args_list} == {6 if count > 20 else 20}


LARGE = """
import torch, manopt

def peak():
    return 1024 * int(next(a for a in open("/proc/self/status") if "VmHWM" in a).split()[1])

torch.manual_seed(0)
a, x = torch.randn(100_000, 70, dtype=torch.float64), torch.randn(70, dtype=torch.float64) / 50
y, before = (a @ x).tanh(), peak()
result = manopt.least_squares(lambda b: (a @ b).tanh() - y, manopt.Euclidean(70), 0.9 * x)
assert result.success and (result.x - x).norm() < 1e-8, result
print((peak() - before - 2**26) / a.nbytes)  # Batched passes take that much at any size.
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_a_tall_jacobian_takes_a_few_times_its_memory():
    done = subprocess.run([sys.executable, "-c", LARGE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 5


def test_a_lack_of_memory_is_not_taken_for_a_missing_derivative():
    class Starved(torch.autograd.Function):
        """The identity, whose second backward pass fails as the CPU's allocator does."""

        @staticmethod
        def forward(ctx, a, depth):
            ctx.depth = depth
            return a.clone()

        @staticmethod
        def backward(ctx, seed):
            if ctx.depth:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return Starved.apply(seed, 1), None

    a = torch.randn(2000, 2, dtype=F64)
    with pytest.raises(RuntimeError, match="allocate memory"):
        least_squares(lambda b: Starved.apply(a @ b, 0) - 1, Euclidean(2), a[0])


def banded(count):
    k = torch.arange(count)
    i, j = torch.cat([k[:-1], k[:-3]]), torch.cat([k[1:], k[3:]])
    a, b = torch.eye(2, dtype=F64) + 0.2 * torch.randn(2, len(i), 2, 2, dtype=F64)

    def term(p, q):
        return (a @ p[..., None] - b @ q[..., None])[..., 0] - 1

    terms = [Residuals(term, i, j), Residuals(lambda p: 0.1 * p, k)]
    return least_squares(terms, Euclidean(2), torch.zeros(count, 2, dtype=F64), fixed=5)


def test_the_marginals_of_a_banded_graph_take_work_in_proportion():
    work = []
    for count in (100, 400):
        result = banded(count)
        with (
            mock.patch.object(_inverse, "on_tensors", side_effect=AssertionError),
            mock.patch.object(_marginals, "_invert", wraps=_marginals._invert) as invert,
        ):
            marginals = result.covariance(joint=False)
        work.append(sum(len(front.coordinates) ** 3 for front in invert.call_args.args[0]))
        whole = result.covariance().view(count, 2, count, 2)
        close(marginals, whole.diagonal(0, 0, 2).permute(2, 0, 1), 1e-9)
    assert work[1] < 5 * work[0]
