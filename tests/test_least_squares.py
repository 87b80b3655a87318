"""`least_squares` of a function: dense, batched and matrix-free."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support import F64, close, same

import manopt
from manopt import Euclidean, SpecialOrthogonal, Sphere, Status, least_squares, losses
from manopt.solvers.squares import _fit

slow = pytest.mark.slow
seeds = st.integers(0, 2**31)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def vector(*values):
    return torch.tensor(values, dtype=F64)


T, TRUTH, START = torch.linspace(0, 4, 30, dtype=F64), vector(3, 0.9, 0.5), vector(2, 1.3, 0.2)


def decay(b):
    return b[..., :1] * torch.exp(-b[..., 1:2] * T.to(b)) + b[..., 2:]


def observed(*batch):
    return decay(TRUTH) + 0.02 * torch.randn(*batch, len(T), dtype=F64)


def fit(y, start=START, **options):
    x0 = start.to(y).expand(*y.shape[:-1], 3)
    return least_squares(lambda b: decay(b) - y, Euclidean(3), x0, **options)


def by_scipy(y, **options):
    """The parameters and their covariance."""
    found = scipy.optimize.curve_fit(
        lambda t, a, k, c: a * np.exp(-k * t) + c,
        *(T.numpy(), y.numpy(), TRUTH.numpy()),
        **{"method": "trf", "jac": "cs", **TIGHT, **options},
    )
    return [torch.from_numpy(a) for a in found]


def rosenbrock(x):
    return torch.stack([10 * (x[..., 1] - x[..., 0] ** 2), 1 - x[..., 0]], -1)


@pytest.fixture
def jacobians():
    with mock.patch.object(_fit, "Dense", wraps=_fit.Dense) as spy:
        yield spy


def test_a_fit_and_its_covariance_are_scipys(device, dtype):
    y = observed()
    (x, covariance), digits = by_scipy(y), 1e-8 if dtype == F64 else 1e-4
    result = fit(y.to(device, dtype))
    assert result.success
    close(result.x, x.to(device, dtype), 0, digits)
    close(result.residuals, (decay(x) - y).to(device, dtype), digits)
    close(result.cost, result.residuals.square().sum() / 2, 0, digits)
    close(result.covariance(), covariance.to(device, dtype), 0, 100 * digits)


def test_the_condition_number_is_not_squared():
    left, right = (torch.linalg.qr(torch.randn(n, 5, dtype=F64)).Q for n in (20, 5))
    a, x = left * torch.logspace(0, -10, 5, dtype=F64) @ right, torch.randn(5, dtype=F64)
    result = least_squares(lambda b: a @ b - a @ x, Euclidean(5), 0 * x)
    assert result.success
    close(result.x, x, 1e-5)


@pytest.mark.parametrize("examples", [5, pytest.param(200, marks=slow)])
def test_units_and_origins_do_not_matter(examples):
    @settings(max_examples=examples)
    @given(seeds)
    def check(seed):
        torch.manual_seed(seed)
        y, origin = observed(), 100 * torch.randn(3, dtype=F64)
        units, weight = (10 ** (24 * torch.rand(4, dtype=F64) - 12)).split(3)
        result = least_squares(
            lambda b: weight * (decay(b / units - origin) - y),
            *(Euclidean(3), (START + origin) * units),
        )
        x, covariance = by_scipy(y)
        assert result.success
        close(result.x / units - origin, x, 1e-7)
        close(result.covariance() / units.outer(units), covariance, 1e-9, 1e-5)

    check()


@pytest.mark.parametrize("examples", [5, pytest.param(100, marks=slow)])
def test_a_batch_of_registrations_is_kabschs(examples):
    group = manopt.SpecialEuclidean(3)

    @settings(max_examples=examples)
    @given(seeds, st.sampled_from([(), (1,), (7,), (2, 3)]), st.floats(-3, 3), st.floats(0, 100))
    def check(seed, batch, exponent, offset):
        torch.manual_seed(seed)
        unit, turn = 10**exponent, SpecialOrthogonal(3).random_point(*batch, dtype=F64)
        a, noise = torch.randn(2, *batch, 3, 10, dtype=F64)
        a, b = unit * (a + offset), unit * (turn @ a + 0.1 * noise - offset)
        result = least_squares(
            lambda x: (x[..., :3, :3] @ a + x[..., :3, 3:] - b).flatten(-2),
            *(group, torch.eye(4, dtype=F64).expand(*batch, 4, 4)),
        )
        centre, image = a.mean(-1, keepdim=True), b.mean(-1, keepdim=True)
        best = SpecialOrthogonal(3).project((b - image) @ (a - centre).mT)
        assert result.success.all()
        close(result.x[..., :3, :3], best, 1e-8)
        close(result.x[..., :3, 3:], image - best @ centre, 1e-8 * unit * (1 + offset))

    check()


def test_each_problem_of_a_batch_ends_by_itself(device, either_path):
    y = observed(70)
    y[1, 4] = math.nan
    result = fit(y.to(device))
    assert result.status[1] == Status.NON_FINITE
    assert result.success.sum() == 69
    same(result.x[1].cpu(), START)
    for k in (0, 2, 69):
        close(result.x[k].cpu(), by_scipy(y[k])[0], 1e-8)


def test_complex_residuals_count_both_parts():
    a, b = torch.randn(8, 3, dtype=torch.complex128), torch.randn(8, dtype=torch.complex128)
    result = least_squares(lambda x: a @ x - b, Euclidean(3, field="complex"), 0 * b[:3])
    close(result.x, torch.linalg.pinv(a) @ b, 1e-9)


def test_fewer_residuals_than_variables_are_met():
    result = least_squares(lambda x: x.square().sum(0, keepdim=True) - 4, Euclidean(3), START)
    assert result.success
    assert result.x.norm().item() == pytest.approx(2, abs=1e-10)


@pytest.mark.parametrize("fixed", [1, -2, [1], slice(1, 2), torch.tensor([False, True, False])])
def test_a_fixed_rate_leaves_a_linear_fit(fixed):
    y, design = observed(), torch.stack([torch.exp(-START[1] * T), 1 + 0 * T], -1)
    result, free = fit(y, fixed=fixed), [0, 2]
    same(result.x[1], START[1])
    close(result.x[free], torch.linalg.pinv(design) @ y, 1e-9)
    expected = torch.zeros(3, 3, dtype=F64)
    expected[::2, ::2] = 2 * result.cost / (len(T) - 2) * (design.T @ design).inverse()
    close(result.covariance(), expected)


@pytest.mark.parametrize("batch", [(), pytest.param((3,), marks=slow)])
def test_a_matrix_free_fit_is_the_dense_one(jacobians, device, batch):
    y = observed(*batch).to(device)
    result = fit(y, linear_solver="iterative")
    assert not jacobians.called
    dense = fit(y)
    assert jacobians.called
    assert result.success.all()
    close(result.x, dense.x, 1e-8)
    close(result.covariance(), dense.covariance(), 0, 1e-5)


@slow
def test_a_large_problem_forms_no_jacobian(jacobians):
    def blurred(x):
        return x + 0.3 * x.roll(1).tanh()

    x = torch.randn(50_000, dtype=F64)
    result = least_squares(lambda a: blurred(a) - blurred(x), Euclidean(len(x)), 0 * x)
    assert result.success
    assert not jacobians.called
    close(result.x, x, 1e-8)


def test_the_losses_have_their_formulas():
    squares = vector(0, 1, 4, 16)
    close(losses.Huber(2)(squares), vector(0, 1, 4, 12))
    close(losses.Cauchy(2)(squares), 4 * vector(1, 1.25, 2, 5).log())
    close(losses.GemanMcClure(2)(squares), vector(0, 0.8, 2, 3.2))


def geman_mcclure(z):
    return np.stack([z / (1 + z), (1 + z) ** -2, -2 * (1 + z) ** -3])


@pytest.mark.parametrize(
    ("ours", "theirs", "scale"),
    [
        (losses.Huber(0.03), "huber", 0.03),
        (losses.Cauchy(0.1), "cauchy", 0.1),
        ("geman-mcclure", geman_mcclure, 1),
        (lambda s: 2 * ((1 + s).sqrt() - 1), "soft_l1", 1),
    ],
    ids=["huber", "cauchy", "geman-mcclure", "own"],
)
def test_a_robust_fit_is_scipys(ours, theirs, scale):
    y = observed()
    y[3::7] += 3
    result = fit(y, loss=ours)
    assert result.success
    close(result.x, by_scipy(y, loss=theirs, f_scale=scale)[0], 1e-6)
    close(result.residuals, decay(result.x) - y)


def test_a_covariance_weighs_by_the_slope_of_the_loss():
    data = vector(-0.5, 0, 0.5, -10, 10)
    result = least_squares(lambda x: x - data, Euclidean(1), vector(0.3), loss="huber")
    close(result.covariance(scaled=False), vector([1 / 3.2]), 1e-9)


def test_the_covariance_of_a_rotation_is_in_its_own_frame():
    group, a = SpecialOrthogonal(3), torch.randn(9, 3, dtype=F64) * vector(1, 2, 5)
    b = a @ group.random_point(dtype=F64).T + 0.01 * torch.randn_like(a)
    result = least_squares(lambda q: (a @ q.T - b).flatten(), group, torch.eye(3, dtype=F64))
    close(result.x, torch.from_numpy(Rotation.align_vectors(b, a)[0].as_matrix()), 1e-9)
    inertia = a.square().sum() * torch.eye(3, dtype=F64) - a.T @ a
    close(result.covariance(scaled=False), inertia.inverse())


def test_the_covariance_of_a_direction_is_that_of_its_entries():
    data = vector(1, 2, 2) / 3 + 0.1 * torch.randn(10, 3, dtype=F64)
    result = least_squares(lambda x: (x - data).flatten(), Sphere(3), vector(1, 0, 0))
    x = data.sum(0) / data.sum(0).norm()
    variance = (x - data).square().sum() / (30 - 2)
    close(result.covariance(), variance * (torch.eye(3) - x.outer(x)) / 10, 1e-11)


def test_a_covariance_follows_the_order_of_its_variables():
    y = observed(2)
    result, whole = fit(y), torch.stack([by_scipy(a)[1] for a in y])
    close(result.covariance(2, 0), whole[:, [2, 0]][..., [2, 0]], 0, 1e-6)
    close(result.covariance([2, 0], joint=False), whole[:, [2, 0], [2, 0], None, None], 0, 1e-6)


def test_only_what_is_determined_has_a_covariance():
    y = torch.randn_like(T)
    result = least_squares(lambda b: b[0] + b[1] + b[2] * T - y, Euclidean(3), START)
    assert result.success
    close(result.covariance(2)[0, 0].item(), np.polyfit(T, y, 1, cov=True)[1][0, 0].item())
    with pytest.raises(ValueError, match="unbounded"):
        result.covariance(0)


def test_an_unbounded_covariance_spares_the_rest_of_a_batch():
    slopes = vector([2, 0], [0, 0])
    result = least_squares(lambda x: slopes * (x - 2), Euclidean(1), torch.ones(2, 1, dtype=F64))
    with pytest.warns(UserWarning, match="in 1 problems"):
        close(result.covariance(scaled=False).flatten(), vector(0.25, math.inf))


def test_a_covariance_says_when_it_means_nothing():
    exact = least_squares(lambda x: 2 * x - 1, Euclidean(3), START)
    with pytest.raises(ValueError, match="scaled=False"):
        exact.covariance()
    stored = pickle.loads(pickle.dumps(exact))
    same(stored.residuals, exact.residuals)
    with pytest.raises(RuntimeError, match="keeps no Jacobian"):
        stored.covariance()
    with pytest.warns(UserWarning, match="did not converge"):
        fit(observed(), max_iterations=1).covariance()


@pytest.mark.parametrize("linear_solver", [None, pytest.param("iterative", marks=slow)])
def test_gradients_reach_data_weights_scale_and_fixed_variables(linear_solver):
    def solved(y, weights, scale, start):
        result = least_squares(
            lambda b: weights * (decay(b) - y),
            *(Euclidean(3), start),
            loss=losses.Cauchy(scale),
            fixed=2,
            linear_solver=linear_solver,
            differentiable=True,
        )
        return torch.cat([result.x, result.cost[None], result.residuals])

    inputs = observed(), 1 + torch.rand_like(T), vector(0.1), TRUTH.clone()
    assert torch.autograd.gradcheck(
        solved, [a.requires_grad_() for a in inputs], atol=1e-7, rtol=1e-5, fast_mode=True
    )


def test_gradients_through_a_batch_are_those_of_the_closed_form(device):
    group = SpecialOrthogonal(3)
    b = torch.randn(4, 3, 3, dtype=F64).to(device).requires_grad_()
    start = torch.eye(3).to(b).expand(4, 3, 3)
    result = least_squares(lambda q: (q - b).flatten(1), group, start, differentiable=True)
    close(*(torch.autograd.grad(q.sum(), b) for q in (result.x, group.project(b))), 1e-7)


def test_without_differentiable_the_result_has_no_graph():
    result = fit(observed().requires_grad_())
    assert not any(a.requires_grad for a in (result.x, result.cost, result.residuals))


def test_a_callback_sees_each_iterate_and_can_stop():
    seen = []

    def callback(i, x, entry):
        seen.append((x, entry.cost))
        return len(seen) == 4

    result = least_squares(rosenbrock, Euclidean(2), vector(-1.2, 1), callback=callback)
    points, costs = (torch.stack(a) for a in zip(*seen, strict=True))
    assert result.status is Status.STOPPED
    same(result.x, points[-1])
    close(costs, rosenbrock(points).square().sum(-1) / 2)
    same(result.history.cost[-4:], costs)
    assert (costs.diff() < 0).all()


@pytest.mark.parametrize(
    ("options", "status"),
    [({"max_iterations": 2}, Status.MAX_ITERATIONS), ({"max_time": 1e-9}, Status.MAX_TIME)],
)
def test_a_limit_ends_the_solve(options, status):
    result = least_squares(rosenbrock, Euclidean(2), vector(-1.2, 1), **options)
    assert result.status is status
    assert result.iterations <= 2


def test_gtol_ends_the_solve_early():
    y = observed()
    rough = fit(y, gtol=0.1)
    assert rough.status is Status.CONVERGED
    assert 1e-6 < rough.grad_norm <= 0.1


def test_progress_is_shown_only_if_asked_for(capsys):
    fit(observed())
    assert capsys.readouterr() == ("", "")
    result = fit(observed(), progress=True)
    assert f"{result.iterations}step" in capsys.readouterr().err


def test_nan_at_a_trial_point_shortens_the_step():
    tried = []
    result = least_squares(lambda x: tried.append(x.item()) or x.log(), Euclidean(1), vector(50))
    assert min(tried) < 0
    assert result.success
    close(result.x, vector(1), 1e-10)


def test_a_saddle_is_left():
    def residual(x):
        return torch.stack([x[0], x[1] ** 2 - 1, x[1] / 2])

    result = least_squares(residual, Euclidean(2), vector(1, 0))
    assert result.success
    close(result.x.abs(), vector(0, 0.875**0.5), 1e-8)


def test_a_variable_that_runs_away_is_no_success():
    def residual(x):
        return torch.stack([x[0] - 2, 1 + 1 / x[1]])

    result = least_squares(residual, Euclidean(2), vector(0, 1))
    assert result.status is Status.DIVERGING
    assert not result.success
    assert [result.x[0].item(), result.cost.item()] == pytest.approx([2, 0.5], abs=1e-6)


@pytest.mark.parametrize(
    ("residual", "options", "error", "message"),
    [
        (torch.sum, {}, ValueError, "unsquared and unsummed"),
        (lambda x: x.expand(2, 3), {}, ValueError, "Flatten the residuals"),
        (lambda x: x[: 2 + (x[0] == 2)], {}, ValueError, "must keep its shape"),
        (lambda x: [x], {}, TypeError, "floating-point tensor, got list"),
        (lambda x: x.detach() - 1, {}, ValueError, "autograd finds no Jacobian"),
        (lambda x: torch.tensor(np.sin(x.numpy())), {}, ValueError, "uses NumPy"),
        ([torch.sin], {}, TypeError, "a list of Residuals"),
        (torch.sin, {"x0": None}, TypeError, "x0 must be"),
        (torch.sin, {"fixed": 3}, IndexError, "the index 3"),
        (torch.sin, {"fixed": torch.tensor([True])}, ValueError, "mask of shape"),
        (torch.sin, {"linear_solver": "qr"}, ValueError, "linear_solver"),
        (torch.sin, {"loss": "tukey"}, ValueError, "cauchy"),
        (torch.sin, {"loss": losses.Huber}, TypeError, "an instance"),
        (torch.sin, {"loss": torch.sum}, ValueError, "of the shape"),
        (torch.sin, {"loss": torch.neg}, ValueError, "must not fall"),
        (lambda x: x - x.mean(0), {"x0": torch.eye(3)}, ValueError, "mixes the problems"),
    ],
)
def test_a_wrong_call_is_explained(residual, options, error, message):
    with pytest.raises(error, match=message):
        least_squares(residual, Euclidean(3), **{"x0": START, **options})


@pytest.mark.parametrize("scale", [0, -1, math.nan, torch.tensor([1.0, 0.0])], ids=str)
def test_the_scale_of_a_loss_is_positive(scale):
    with pytest.raises(ValueError, match="scale"):
        losses.Cauchy(scale)
