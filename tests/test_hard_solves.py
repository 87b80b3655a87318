"""Ordinary inputs on which it is easy to report a wrong success, or a wrong failure."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch
from sklearn.datasets import load_breast_cancer, load_wine
from support import F64, leaves
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt import Euclidean, Grassmann, Sphere, Status, Stiefel, least_squares, minimize
from manopt.solvers import LBFGS, Stopping, Verdict

F32 = torch.float32


def by_minimize(residual, manifold, start, **options):
    return minimize(lambda x: residual(x).square().sum() / 2, manifold, start, **options)


fits = pytest.mark.parametrize("fit", [by_minimize, least_squares], ids=["cost", "residuals"])


def vector(*entries, dtype=F64):
    return torch.tensor(entries, dtype=dtype)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def near(x, expected, rtol):
    return torch.allclose(x.double(), torch.as_tensor(expected, dtype=F64), rtol=rtol, atol=0)


def fails_naming(result, cause):
    unexplained = result.success or result.status == Status.MAX_ITERATIONS
    return not unexplained and cause in result.message


def covariance(load):
    return torch.cov(torch.tensor(load().data).T)


def angle_to_leading_subspace(x, c):
    rest = torch.linalg.eigh(c.double()).eigenvectors[:, : -x.shape[1]]
    return torch.linalg.matrix_norm(rest.T @ x.double(), 2).clamp(max=1).asin()


def peak(t, *truth):
    def model(b):
        return b[0] * torch.exp(-(((t - b[1]) / b[2]) ** 2) / 2)

    y = model(truth)
    return lambda b: model(b) - y


def is_peak(b, *truth):
    """The sign of the width does not matter."""
    return near(torch.cat([b[:2], b[2:].abs()]), truth, 1e-7)


# Successes that would be wrong.


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [3, 5, 8])
def test_float32_pca_of_raw_data(columns, seed):
    """Past three columns, float32 may not resolve the gap; a failure is then right."""
    c, manifold = covariance(load_wine).float(), Stiefel(13, columns)
    result = minimize(lambda x: -torch.trace(x.T @ c @ x), manifold, generator=seeded(seed))
    assert result.success or columns > 3
    assert not result.success or angle_to_leading_subspace(result.x, c) < 1e-2


@pytest.mark.parametrize("seed", range(10))
def test_a_cost_that_is_drawn_anew_at_each_call(seed):
    d, generator = torch.arange(1.0, 7.0), seeded(seed)

    def cost(x):
        return x @ (d * x) + 0.01 * torch.randn(6, generator=generator) @ x

    assert fails_naming(minimize(cost, Sphere(6), generator=generator), "random")


def nonnegative_fits(seeds, method):
    """For each seed, the success, and the excess over the least cost as a share of it."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        a = rng.uniform(size=(20, 10))
        b = a @ (rng.uniform(size=10) * (rng.uniform(size=10) < 0.6)) + 0.05 * rng.normal(size=20)
        least = scipy.optimize.nnls(a, b)[1] ** 2
        a, b = torch.tensor(a), torch.tensor(b)
        result = minimize(
            lambda x, a=a, b=b: (a @ x - b).square().sum(),
            *(manopt.Positive(10), torch.ones(10, dtype=F64)),
            method=method,
        )
        yield bool(result.success), result.cost.item() / least - 1


@pytest.mark.parametrize(
    ("seeds", "method"),
    [
        (range(3), "lbfgs"),
        pytest.param(range(3, 100), "lbfgs", marks=pytest.mark.slow),
        pytest.param(range(6), "nonsmooth", marks=pytest.mark.slow),
    ],
)
def test_a_positive_entry_does_not_stay_at_zero_against_its_slope(seeds, method):
    ends = dict(zip(seeds, nonnegative_fits(seeds, method), strict=True))
    assert [seed for seed, (success, excess) in ends.items() if success and excess > 1e-8] == []
    assert sum(success for success, _ in ends.values()) >= 0.9 * len(seeds)


@fits
@pytest.mark.parametrize("seed", [1, 3, 34, 38])
def test_a_nonnegative_mixture_of_overlapping_peaks(fit, seed, dtype):
    rng = np.random.default_rng(seed)
    a = np.exp(-25 * (np.linspace(0, 1, 200)[:, None] - np.linspace(0, 1, 10)) ** 2)
    weights = rng.random(10) * (rng.random(10) < 0.4)
    b = a @ weights / weights.sum() + 0.005 * rng.normal(size=200)
    best = torch.from_numpy(scipy.optimize.nnls(a, b)[0])
    a, b = (torch.tensor(array, dtype=dtype) for array in (a, b))
    result = fit(lambda x: a @ x - b, manopt.Positive(10), torch.ones(10, dtype=dtype))
    assert result.success
    assert (result.x - best).norm() < 10 * result.error + 1e-13
    assert result.error < (1e-8 if dtype == F64 else 1e-2)


@fits
@pytest.mark.parametrize(("decades", "seed"), [(3, 13), (3, 18), (5, 54)])
def test_a_tiny_positive_entry_of_a_steep_column_counts_in_float32(fit, decades, seed):
    rng = np.random.default_rng(seed)
    a = (rng.normal(size=(29, 12)) + 1) * 10 ** rng.uniform(-decades, decades, 12)
    a, b = (torch.tensor(array, dtype=F32) for array in (a, rng.normal(size=29)))
    units = a.double().norm(dim=0)
    best = torch.from_numpy(scipy.optimize.nnls(a / units, b.double())[0]) / units
    result = fit(lambda x: a @ x - b, manopt.Positive(12), torch.ones(12, dtype=F32))
    assert result.success
    assert (result.x / best)[best > 0].log().norm() < min(10 * result.error, 1e-2)


def test_positive_entries_of_very_different_sizes_are_each_found():
    best = vector(1e-40, 1e-20, 1e-3, 1)
    result = minimize(
        lambda x: (x / best).log().square().sum() + 1, manopt.Positive(4), torch.ones(4, dtype=F64)
    )
    assert result.success
    assert near(result.x, best, 1e-7)


def test_a_start_at_the_point_farthest_from_the_target(dtype):
    sphere, north = Sphere(3), vector(0, 0, 1, dtype=dtype)
    result = minimize(lambda x: sphere.dist(x, -north) ** 2, sphere, north)
    assert result.success
    assert result.cost < torch.finfo(dtype).eps


@fits
def test_a_peak_far_from_its_start(fit):
    t = torch.linspace(400, 700, 61, dtype=F64)
    result = fit(peak(t, 3, 550, 10), Euclidean(3), vector(1, 1, 1))
    assert is_peak(result.x, 3, 550, 10) if result.success else "plateau" in result.message


@fits
def test_a_peak_that_can_widen_without_end(fit):
    result = fit(
        peak(torch.linspace(0, 10, 50, dtype=F64), 3, 4, 1), Euclidean(3), vector(1, -10, 1)
    )
    assert is_peak(result.x, 3, 4, 1) if result.success else result.status == Status.DIVERGING


def test_an_infimum_at_infinity(dtype):
    result = minimize(lambda x: x.exp().sum(), Euclidean(3), torch.zeros(3, dtype=dtype))
    assert result.status == Status.DIVERGING


@fits
def test_beale_in_float32_from_the_side_of_its_endless_valley(fit):
    def residual(x):
        return vector(1.5, 2.25, 2.625, dtype=F32) - x[0] * (1 - x[1] ** torch.arange(1, 4))

    result = fit(residual, Euclidean(2), vector(-1, 1, dtype=F32))
    assert not result.success or near(result.x, [3, 0.5], 1e-4)
    assert fit(residual, Euclidean(2), vector(1, 1, dtype=F32)).success


@fits
def test_meyer_with_shifted_variables(fit, dtype):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y = vector(*y, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872, dtype=dtype)
    t = 50 + 5 * torch.arange(16, dtype=dtype)

    def residual(shifted):
        x = shifted - 100
        return x[0] * torch.exp(x[1] / (t + x[2])) - y

    result = fit(residual, Euclidean(3), vector(0.02, 4000, 250, dtype=dtype) + 100)
    assert result.success or dtype == F32
    assert not result.success or near(result.cost, 87.9458551 / 2, 1e-2 if dtype == F32 else 1e-8)


def test_a_cost_that_tells_two_bases_of_a_subspace_apart():
    a, weights = torch.diag(torch.arange(1, 7, dtype=F64)), vector(1, 2)
    result = minimize(lambda x: (x * (a @ x) * weights).sum(), Grassmann(6, 2), dtype=F64)
    assert fails_naming(result, "rotated")


@pytest.mark.parametrize("manifold", [Euclidean(4), Sphere(4)], ids=repr)
@pytest.mark.parametrize("b", [(0.3, -0.2, 0.1, 0.4), (0, 0.05, 0, 0)], ids=str)
def test_a_gradient_that_leaves_out_a_linear_term(manifold, b, dtype):
    d, b = vector(1, 2, 3, 4, dtype=dtype), vector(*b, dtype=dtype)
    for _ in range(3):
        start = manifold.random_point(dtype=dtype)
        result = minimize(lambda x: x @ (d * x) + b @ x, manifold, start, grad=lambda x: 2 * d * x)
        assert fails_naming(result, "gradient")


def test_a_detached_term_under_a_penalty():
    """Autograd's slope and the penalty's cancel at 1.95, and the minimiser is 1.3."""
    result = minimize(
        lambda x: ((x - 2) ** 2 + x.detach() ** 2 / 2).sum(),
        *(Euclidean(1), torch.zeros(1)),
        penalty=manopt.penalties.L1(0.1),
    )
    assert fails_naming(result, "gradient")


@pytest.mark.parametrize("seed", range(3))
def test_the_kinks_of_a_small_network_are_named(seed):
    a, b = torch.randn(60, 2, dtype=F64, generator=seeded(9)), torch.linspace(-1, 1, 60, dtype=F64)

    def cost(w):
        outputs = (a @ w[:8].view(2, 4) + w[8:12]).relu() @ w[12:16] + w[16]
        return (outputs - b).square().mean() + 1e-3 * w @ w

    start = torch.randn(17, dtype=F64, generator=seeded(seed))
    assert fails_naming(minimize(cost, Euclidean(17), start), "has a kink")


def test_a_kink_is_named_to_a_smooth_method():
    result = minimize(
        lambda x: (1 - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2).abs(), Euclidean(2), vector(-1.2, 1)
    )
    assert result.cost < 1e-10 or fails_naming(result, "kink")


# Failures that would be wrong.


def powell(x):
    a, b, c, d = x
    return torch.stack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@fits
@pytest.mark.parametrize(
    ("residual", "start", "minimiser"),
    [
        (powell, (3, -1, 0, 1), 0),
        (lambda x: (x - 1) ** 2, (3, -1, 0), 1),
        (lambda x: torch.stack([x[0] - x[1], (x[0] + x[1] - 4) ** 3]), (3, -1), 2),
    ],
    ids=["powell", "quartic", "sextic"],
)
def test_a_minimum_with_a_singular_hessian(fit, residual, start, minimiser):
    result = fit(residual, Euclidean(len(start)), vector(*start), max_iterations=300)
    assert result.success
    assert (result.x - minimiser).abs().max() < 1e-3
    assert result.cost < 1e-18


@fits
def test_a_peak_that_is_found_from_far_down_its_tail(fit):
    """From where the model is 1e-196, a solver may also find the plateau or the endless valley."""
    result = fit(
        peak(torch.linspace(0, 10, 50, dtype=F64), 3, 4, 1), Euclidean(3), vector(1, -30, 1)
    )
    assert bool(result.success) == is_peak(result.x, 3, 4, 1)
    assert result.success or result.status == Status.DIVERGING or "plateau" in result.message


@fits
def test_a_dose_response_curve_with_a_dose_of_zero(fit):
    """For an exponent below 1, autograd's derivative at that dose is NaN."""
    doses = vector(0, 0.1, 0.3, 1, 3, 10, 30)

    def hill(b):
        return b[0] * (doses / b[1]) ** b[2] / (1 + (doses / b[1]) ** b[2])

    y = hill((5, 0.8, 0.7))
    result = fit(lambda b: hill(b) - y, Euclidean(3), vector(4, 1, 1))
    assert result.success
    assert near(result.x, [5, 0.8, 0.7], 1e-6)


@fits
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_float64_fit_whose_abscissae_are_float32(fit, noise):
    """An entry of the point times a float32 vector is float32, and the data widen it again."""
    t = torch.linspace(0, 5, 40)
    y = 2.5 * torch.exp(-1.3 * t.double()) + 0.5 + noise * torch.randn(40, dtype=F64)
    exact = scipy.optimize.least_squares(
        lambda b: b[0] * np.exp(-b[1] * t.double().numpy()) + b[2] - y.numpy(),
        [1, 1, 0],
        ftol=1e-14,
    )
    result = fit(lambda b: b[0] * torch.exp(-b[1] * t) + b[2] - y, Euclidean(3), vector(1, 1, 0))
    assert result.success
    assert near(result.x, exact.x, 1e-4)


def test_a_reactor_design_whose_powers_are_undefined_outside_its_bounds():
    """Problem 104 of Hock and Schittkowski."""

    def cost(x):
        return (0.4 * (x[:2] / x[6:]) ** 0.67 - x[:2]).sum() + 10

    def inequality(x):
        a, b, c, d = x.view(4, 2)
        flows = 0.0588 * c * d + 0.1 * a.cumsum(0) - 1
        rates = 4 * b / c + 2 / (b**0.71 * c) + 0.0588 * d / b**1.3 - 1
        return torch.cat([flows, rates, 1 - cost(x)[None], cost(x)[None] - 4.2, 0.1 - x, x - 10])

    result = minimize(
        cost, Euclidean(8), vector(6, 3, 0.4, 0.2, 6, 6, 1, 0.5), inequality=inequality
    )
    assert result.success
    assert near(result.cost, 3.95116344, 1e-8)


def test_ordered_pca_of_a_spectrum_that_falls_like_a_gaussian():
    q = manopt.Orthogonal(10).random_point(dtype=F64)
    data = torch.exp(-((torch.arange(10, dtype=F64) / 2) ** 2))[:, None] * q.T
    weights = torch.arange(7, 0, -1, dtype=F64)
    flags = manopt.Flag(10, tuple(range(1, 8)))
    result = minimize(
        lambda x: -((data @ x).square() * weights).sum(), flags, dtype=F64, max_iterations=1000
    )
    assert result.success
    assert (q.T @ result.x).fill_diagonal_(0).abs().max() < 1e-5


def test_time_that_runs_out_in_the_second_component(monkeypatch):
    """The clock stands still until the search of the second component has begun."""
    a = torch.randn(6, 6, dtype=F64)
    clock, signs = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def callback(i, x, entry):
        signs.append(x.det().sign())
        clock[0] = 100.0 * float(signs[-1] != signs[0])

    group = manopt.Orthogonal(6)
    result = minimize(lambda x: (x - a).square().sum(), group, callback=callback, max_time=10)
    u, s, vh = torch.linalg.svd(a)
    s[-1] *= signs[0] * (u @ vh).det()
    assert signs[-1] != signs[0]
    assert near(result.cost, a.square().sum() + 6 - 2 * s.sum(), 1e-12)
    assert "component" in result.message


@dataclass(frozen=True)
class GoodEnough(Stopping):
    """The manual's example."""

    target: float

    def judge(self, problem, state, running):
        good = state.here.cost <= self.target
        stuck = problem.column(False) if state.exhausted is None else state.exhausted
        return Verdict(
            ended=good | stuck, status=torch.where(good, Status.CONVERGED, Status.STALLED)
        )


def test_gtol_under_a_stopping_rule_of_the_users():
    d, solver = torch.arange(1, 7, dtype=F64), LBFGS(stopping=GoodEnough(-1.0))
    result = minimize(lambda x: x @ (d * x), Sphere(6), method=solver, gtol=1e-2)
    assert result.status == Status.CONVERGED
    assert result.grad_norm <= 1e-2 < result.history.grad_norm[:-1].min()


def test_a_variable_that_is_detached(dtype):
    def cost(x):
        return (x[0] - 1) ** 2 + (x[1].detach() - 2) ** 2

    result = minimize(cost, Euclidean(2), torch.zeros(2, dtype=dtype), max_iterations=50)
    assert fails_naming(result, "gradient")


@dataclass(frozen=True)
class Plane(manopt.Manifold):
    shape = (2,)
    dim = 2

    def project(self, a):
        return a

    def to_tangent(self, x, a):
        return a


@fits
@pytest.mark.parametrize("unit", [1, 1e-4, 1e-8])
def test_a_users_flat_space_on_a_badly_scaled_fit(fit, unit):
    t = torch.linspace(80, 800, 14, dtype=F64) / unit
    y = 240 * -(-5.5e-4 * unit * t).expm1() + 0.1 * torch.randn_like(t)
    built_in, own = (
        fit(lambda b: b[0] * -(-b[1] * t).expm1() - y, manifold, vector(500, 1e-4 * unit))
        for manifold in (Euclidean(2), Plane())
    )
    assert built_in.success
    assert own.success
    assert near(own.x, built_in.x, 1e-7)


# Problems on which first-order steps crawl.


@pytest.mark.parametrize("family", [Grassmann, Stiefel])
@pytest.mark.parametrize(("load", "columns"), [(load_wine, 5), (load_breast_cancer, 5)])
def test_pca_of_raw_data_takes_few_iterations(load, columns, family):
    c = covariance(load)
    result = minimize(lambda x: -torch.trace(x.T @ c @ x), family(len(c), columns))
    assert result.success
    assert angle_to_leading_subspace(result.x, c) < 1e-7
    assert result.iterations <= 250


def test_joint_diagonalisation_takes_few_iterations():
    """Pham's criterion is zero where the columns undo the mixing, in any order."""
    n = 10
    u, v = manopt.Orthogonal(n).random_point(2, dtype=F64)
    mixing = u * torch.logspace(0, -2, n, dtype=F64) @ v
    c = mixing * torch.randn(20, 1, n, dtype=F64).exp() @ mixing.T

    def cost(x):
        d = x.T @ c @ x
        return (d.diagonal(dim1=-2, dim2=-1).log().sum(-1) - d.logdet()).mean()

    result = minimize(cost, manopt.Oblique(n, n), torch.eye(n, dtype=F64))
    assert result.success
    sources = (mixing.T @ result.x).abs().sort(0).values
    assert (sources[-2] / sources[-1]).max() < 1e-7
    assert result.iterations <= 300


# Problems whose memory or work could grow faster than their size.


class Meter(TorchDispatchMode):
    """Adds up the bytes that torch writes, and fails once its tensors hold more than `room`."""

    def __init__(self, room=2e9):
        super().__init__()
        self.room, self.written, self.held = room, 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.eye and 8 * args[0] * args[-1] > self.room:
            pytest.fail(f"an identity of shape {args} does not fit")
        result = function(*args, **(kwargs or {}))
        for a in [] if function.is_view else leaves(result):
            if isinstance(a, torch.Tensor) and a.layout == torch.strided and not a._is_zerotensor():
                storage = a.untyped_storage()
                self.written += a.nbytes
                if id(storage) not in self.held:
                    weakref.finalize(storage, self.held.pop, id(storage))
                self.held[id(storage)] = storage.nbytes()
        if sum(self.held.values()) > self.room:
            pytest.fail(f"{function} takes the tensors to {sum(self.held.values()):.3g} bytes")
        return result


def test_the_meter_sees_what_is_held_and_not_what_is_freed():
    with Meter(room=10_000) as meter:
        for _ in range(5):
            kept = torch.ones(1000)
        assert meter.written == 5 * kept.nbytes
        with pytest.raises(pytest.fail.Exception, match="takes the tensors"):
            torch.ones(2000)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.exp()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].exp()


def test_many_residuals_through_a_function_with_one_derivative():
    t = torch.linspace(0, 4, 65_536, dtype=F64)
    y = 3 * torch.exp(-0.7 * t)
    with Meter(room=400 * t.nbytes):
        result = least_squares(
            lambda b: b[0] * Exp.apply(-b[1] * t) - y, Euclidean(2), vector(1, 1)
        )
    assert result.success
    assert near(result.x, [3, 0.7], 1e-8)


@pytest.mark.slow
def test_a_large_jacobian_takes_a_few_times_its_own_memory():
    a, truth = torch.randn(100_000, 280, dtype=F64) / 280**0.5, torch.randn(280, dtype=F64)

    def model(b):
        return torch.tanh((a @ b)[:, None] + torch.linspace(-1, 1, 4, dtype=F64)).sum(1)

    y = model(truth)
    with Meter(room=5 * a.nbytes):
        result = least_squares(lambda b: model(b) - y, Euclidean(280), truth + 1e-7)
    assert result.success
    assert (result.x - truth).abs().max() < 1e-8


def test_the_marginals_of_a_banded_graph_take_work_in_proportion():
    """The covariance is the inverse of the graph's Laplacian without its fixed vertex."""
    written = []
    for n in (1000, 4000):
        i = torch.cat([torch.arange(n - gap) for gap in (1, 2, 3)])
        j = torch.cat([torch.arange(gap, n) for gap in (1, 2, 3)])
        edges = manopt.Residuals(lambda a, b: b - a - 1, i, j)
        result = least_squares(edges, Euclidean(2), torch.zeros(n, 2, dtype=F64), fixed=0)
        with Meter() as meter:
            marginals = result.covariance(joint=False, scaled=False)
        written.append(meter.written)
        identity = scipy.sparse.identity(n, format="csr")
        incidence = (identity[j.numpy()] - identity[i.numpy()])[:, 1:]
        laplacian = (incidence.T @ incidence).tocsc()
        for k in (1, n // 2, n - 1):
            column = scipy.sparse.linalg.spsolve(laplacian, 1.0 * (np.arange(1, n) == k))
            assert near(marginals[k].diagonal(), column[k - 1], 1e-7)
    assert written[1] < 6 * written[0]


@pytest.mark.slow
def test_a_large_batch_with_kinks_stops_in_time(monkeypatch):
    """On this clock, a second is a gigabyte that torch has written."""
    target, meter = torch.randn(200, 500, dtype=F64), Meter(room=1e9)
    monkeypatch.setattr("time.perf_counter", lambda: meter.written / 1e9)
    with meter:
        result = minimize(
            lambda x: (x - target).abs().sum(-1),
            *(Euclidean(500), torch.zeros_like(target)),
            method="nonsmooth",
            max_time=2,
        )
    assert meter.written < 3e9
    assert (result.cost < target.abs().sum(-1)).all()
