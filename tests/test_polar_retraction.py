"""The retraction by matrix products, against the SVD, on each of its paths."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import F64, close, every_stepper, rounding
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt import Stiefel
from manopt.manifolds._linalg.newton_schulz import LONGEST_BLIND_STEP, orthonormalize

# Both sides of each switch: one iteration, plain coefficients, and the SVD.
LENGTHS = [0, 1e-6, 1e-4, 2e-4, 0.018, 0.019, 0.3, 0.44, 0.45, 1, 3, 9.9, 10.1, 1e3]


def svd_polar(y):
    u, _, vh = torch.linalg.svd(y.double(), full_matrices=False)
    return (u @ vh).to(y.dtype)


def rank_one_step(x):
    across = torch.randn(len(x), 1).to(x)
    for _ in range(2):
        across = across - x @ (x.T @ across)
    v = across @ torch.randn(1, x.shape[1]).to(x)
    return v / v.norm()


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.__name__, args, result))
        return result

    def used(self, *words):
        return any(word in name for name, _, _ in self.calls for word in words)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("rank_one", [False, True])
def test_equals_the_svd(length, rank_one, dtype, device, either_path):
    manifold = Stiefel(20, 5)
    x = manifold.random_point(dtype=dtype, device=device)
    v = length * (rank_one_step(x) if rank_one else manifold.random_tangent(x))
    limit = rounding(dtype) * max(1, length / 30)
    close(manifold.retract(x, v), svd_polar(x + v), limit)
    close(manopt.GradientDescent(manifold).step(1.0, x, -v)[0], svd_polar(x + v), limit)


@given(st.integers(1, 9), st.integers(0, 9), st.floats(-5, 3.9), st.floats(0, 1), st.booleans())
def test_a_plan_serves_every_step_within_its_reach(p, extra, exponent, share, single):
    manifold, reach = Stiefel(p + extra, p), 10**exponent
    x = manifold.random_point(dtype=torch.float32 if single else F64)
    y = x + share * reach * manifold.random_tangent(x)
    close(orthonormalize(y, None, reach), svd_polar(y), rounding(x.dtype) * max(1, reach / 30))


@given(st.floats(-3, 1), st.floats(0, 3))
def test_a_plan_is_never_wrong_beyond_its_reach(exponent, excess):
    x = Stiefel(7, 3).random_point(dtype=F64)
    y = x + 10 ** (exponent + excess) * rank_one_step(x)
    q = orthonormalize(y, None, 10**exponent)
    assert q.isnan().all() or torch.allclose(q, svd_polar(y), atol=1e-11, rtol=0)


@pytest.mark.parametrize("retraction", ["polar", "qr", "cayley"])
@pytest.mark.parametrize("length", [1e3, 1e8])
def test_a_huge_step_of_rank_one_stays_on_the_manifold(retraction, length, dtype):
    manifold = Stiefel(12, 4, retraction=retraction)
    for x in manifold.random_point(20, dtype=dtype):
        assert manifold.contains(manifold.retract(x, length * rank_one_step(x)))


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("shape", [(520, 512), (520, 513), (2, 1), (3, 3)])
def test_steps_of_unknown_length_at_each_width(shape, field, blind):
    manifold = Stiefel(*shape, field=field)
    x = manifold.random_point()
    v = 50 * manifold.random_tangent(x)
    with Record() as record:
        y, _ = manopt.GradientDescent(manifold).step(1.0, x, -v)
    u, _, vh = torch.linalg.svd((x + v).cdouble(), full_matrices=False)
    close(y.cdouble(), u @ vh, 2e-5)
    assert record.used("cholesky") == (shape[1] <= 512)


def test_a_step_too_long_for_an_accelerator_is_an_error(blind):
    stepper = manopt.GradientDescent(Stiefel(12, 4))
    x = stepper.manifold.random_point()
    with pytest.raises(manopt.NonFiniteError, match="further than 10000"):
        stepper.many_steps(10 * LONGEST_BLIND_STEP, 1, rank_one_step, x)


def test_one_bad_matrix_spoils_no_other():
    manifold = Stiefel(6, 2)
    x = manifold.random_point(3, dtype=F64)
    v = manifold.random_tangent(x) * torch.tensor([0.1, math.nan, 1e6]).view(3, 1, 1)
    y = manifold.retract(x, v)
    assert y[1].isnan().all()
    close(y[::2], svd_polar((x + v)[::2]))


@every_stepper
@pytest.mark.parametrize("shape", [(30, 4), (300, 40), (50, 50)])
def test_an_ordinary_step_factorises_nothing(make, shape, either_path):
    stepper = make(Stiefel(*shape))
    x = stepper.manifold.random_point()
    x, state = stepper.step(0.01, x, torch.randn(shape))
    with Record() as ordinary:
        stepper.step(0.02, x, torch.randn(shape), state)
    assert not ordinary.used("svd", "_qr", "eig")
    if either_path == "host" or stepper._whole.reaches(0.02, [x])[0] < 0.1:
        assert not ordinary.used("_solve", "cholesky")
    with Record() as projection:
        stepper.manifold.project(x)
    assert projection.used("svd")


@pytest.mark.parametrize("retraction", ["polar", "qr", "cayley"])
def test_no_step_forms_an_n_by_n_matrix(retraction):
    stepper = manopt.Adam(Stiefel(200_000, 2, retraction=retraction))  # That would take 160 GB.
    x = stepper.manifold.random_point()
    assert stepper.manifold.contains(stepper.step(0.1, x, torch.randn_like(x))[0])


@pytest.mark.parametrize(
    "retraction",
    ["polar", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qr", "cayley"))],
)
def test_twenty_thousand_float32_steps_do_not_drift(retraction):
    stepper = manopt.Momentum(Stiefel(32, 4, retraction=retraction))
    x, _ = stepper.many_steps(0.01, 20_000, torch.randn_like, stepper.manifold.random_point())
    assert (x.double().T @ x.double() - torch.eye(4)).abs().max() <= 1e-6


def test_products_avoid_reduced_precision(device):
    manifold = Stiefel(300, 40)
    x = manifold.random_point(device=device)
    grad = torch.randn_like(x)
    expected = manopt.Adam(manifold).step(0.1, x, grad)
    torch.set_float32_matmul_precision("medium")
    try:
        with Record() as record:
            actual = manopt.Adam(manifold).step(0.1, x, grad)
    finally:
        torch.set_float32_matmul_precision("highest")
    close(actual, expected, 1e-6, 1e-5)
    assert {result.dtype for name, _, result in record.calls if "mm" in name} == {F64}


@pytest.mark.parametrize("shape", [(512, 1), (513, 4), (5000, 1), (20_000, 8), (200_001, 4)])
def test_tall_frames_with_equal_entries_are_accurate_in_float32(shape):
    manifold = Stiefel(*shape)
    clusters = torch.nn.functional.one_hot(torch.arange(shape[0]) % shape[1]).float()
    x = manifold.project(clusters)
    for y in (x, manopt.Adam(manifold).step(1e-3, x, clusters.roll(1, 1))[0]):
        assert manifold.contains(y)
        assert (y.double().T @ y.double() - torch.eye(shape[1])).abs().max() < 1e-5


@pytest.mark.parametrize(("n", "p"), [(1023, 64), (1024, 64), (161, 161), (162, 162)])
def test_large_float32_steps_agree_with_float64(n, p):
    manifold = manopt.Stiefel(n, p)
    x, grads = manifold.random_point(), torch.randn(3, n, p)
    ends = []
    for kind in (torch.float32, torch.float64):
        draws = iter(grads.to(kind))
        ends.append(
            manopt.Adam(manifold).many_steps(0.3, 3, lambda _, d=draws: next(d), x.to(kind))[0]
        )
    close(ends[0].double(), ends[1], 1e-6)
