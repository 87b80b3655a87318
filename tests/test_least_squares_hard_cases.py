"""Sums of squares on which a solver is easily wrong. Each right value is found independently."""

import math

import pytest
import torch
from scipy import optimize

import manopt
from manopt import Euclidean, Positive, Residuals, Status, least_squares
from manopt.manifolds import _host

F32, F64 = torch.float32, torch.float64
SOLVERS = pytest.mark.parametrize("solver", ["direct", "iterative"])
SPARSE = pytest.mark.parametrize("sparse", [False, True])
slow = pytest.mark.slow


def normal(*shape):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(sum(shape)))


def vector(*entries, dtype=F64):
    return torch.tensor(entries, dtype=dtype)


def solve(function, manifold, x0, sparse, **options):
    """`function` takes leading axes, so it serves as the one term of a sparse problem too."""
    if sparse:
        return least_squares(Residuals(function, [0]), manifold, x0[None], **options)
    return least_squares(function, manifold, x0, **options)


@SOLVERS
@pytest.mark.parametrize("target", [-2, 2])
def test_a_product_leaves_its_saddle_at_zero(target, solver):
    x0 = vector(0, 0)
    result = least_squares(lambda b: b[:1] * b[1:] - target, Euclidean(2), x0, linear_solver=solver)
    assert result.success
    assert result.x.prod().item() == pytest.approx(target)


@pytest.mark.parametrize("target", [-2, 2])
def test_minimize_leaves_that_saddle_too(target):
    result = manopt.minimize(lambda b: (b.prod() - target) ** 2, Euclidean(2), vector(0, 0))
    assert result.success
    assert result.x.prod().item() == pytest.approx(target)


@SPARSE
@pytest.mark.parametrize("dtype", [F32, F64])
def test_variables_that_press_on_zero_do_not_halt_the_rest(sparse, dtype):
    a, b = normal(40, 20), normal(40)
    expected = torch.from_numpy(optimize.nnls(a.numpy(), b.numpy())[0])
    assert 5 < (expected == 0).sum() < 15
    a, b, x0 = a.to(dtype), b.to(dtype), torch.ones(20, dtype=dtype)
    result = solve(lambda x: x @ a.T - b, Positive(20), x0, sparse)
    assert result.success
    assert result.iterations < 40
    assert (result.x > 0).all()
    assert (result.x - expected).abs().max() < (1e-6 if dtype == F64 else 1e-3)


def test_only_variables_off_their_bound_have_a_gradient():
    a, b = normal(40, 8), normal(40).requires_grad_()
    off = torch.from_numpy(optimize.nnls(a.numpy(), b.detach().numpy())[0] > 0)
    x0 = torch.ones(8, dtype=F64)
    least_squares(lambda x: a @ x - b, Positive(8), x0, differentiable=True).x.sum().backward()
    assert not off.all()
    assert torch.allclose(b.grad, torch.linalg.pinv(a[:, off]).sum(0))


@SPARSE
@pytest.mark.parametrize("target", [1e-30, 1e30])
def test_a_column_may_change_by_thirty_orders(target, sparse):
    data = math.log(target) + vector(-0.1, 0.1)
    result = solve(lambda x: x.log() - data, Positive(1), vector(1), sparse)
    assert result.success
    assert result.x.item() / target == pytest.approx(1)


@slow
@SPARSE
def test_a_cost_that_has_fallen_by_fifty_orders_has_not_vanished(sparse):
    t = torch.linspace(0, 100, 50, dtype=F64)
    y = 3 * (0.02 * t).exp() + 0.1 * normal(50)

    def residual(b):
        return b[..., :1] * (b[..., 1:] * t).exp() - y

    expected = optimize.least_squares(lambda b: residual(torch.tensor(b)).numpy(), [3, 0.02])
    result = solve(residual, Euclidean(2), vector(1, 1), sparse)
    assert result.success
    assert result.cost.item() == pytest.approx(expected.cost)


def test_such_a_cost_is_no_success_early_on():
    t = torch.linspace(0, 100, 50, dtype=F64)
    result = least_squares(
        lambda b: b[0] * (b[1] * t).exp() - 3, Euclidean(2), vector(1, 2), max_iterations=40
    )
    assert not result.success or result.cost < 1e-20


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("peak", [False, True])
def test_tiny_amplitudes_from_a_start_of_ones(peak, dtype):
    t, truth = torch.linspace(0, 4, 30, dtype=dtype), vector(2.5e-12, 1.6, 5e-13, dtype=dtype)

    def model(b):
        return b[0] * (-((t - b[1]) ** 2) if peak else -b[1] * t).exp() + b[2]

    result = least_squares(lambda b: model(b) - model(truth), Euclidean(3), torch.ones_like(truth))
    assert result.success
    assert (result.x / truth - 1).abs().max() < (1e-4 if dtype == F32 else 1e-9)


def powell(b):
    w, x, y, z = b.unbind(-1)
    rows = [w + 10 * x, 5**0.5 * (y - z), (x - 2 * y) ** 2, 10**0.5 * (w - z) ** 2]
    return torch.stack(rows, -1)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("loss", [None, "huber"])
@pytest.mark.parametrize(
    "residual",
    [
        pytest.param(lambda b: b @ normal(4, 6).to(b), id="linear"),
        pytest.param(powell, marks=slow),
        pytest.param(torch.square, marks=slow),
    ],
)
def test_residuals_that_vanish_at_the_origin(residual, loss, dtype):
    result = least_squares(residual, Euclidean(4), vector(3, -1, 0, 1, dtype=dtype), loss=loss)
    assert result.status == Status.CONVERGED
    assert result.x.abs().max() < 1e-5


@SPARSE
def test_covariance_of_a_line_through_timestamps(sparse):
    t, y = 1.7e9 + torch.linspace(0, 400, 30, dtype=F64), normal(30)
    result = solve(lambda b: b[..., :1] * t + b[..., 1:] - y, Euclidean(2), vector(0, 0), sparse)
    mean, spread = t.mean(), (t - t.mean()).square().sum()
    expected = vector(1, -mean, -mean, mean**2 + spread / 30).view(2, 2) / spread
    assert torch.allclose(result.covariance(scaled=False), expected, rtol=1e-5, atol=0)


def chain(weight):
    i = torch.arange(199)
    terms = [Residuals(lambda a, b: b - a - 1, i, i + 1), Residuals(lambda a: weight * a, [0])]
    return least_squares(terms, Euclidean(1), torch.zeros(200, 1, dtype=F64))


def test_a_weak_anchor_is_told_from_a_free_gauge():
    assert chain(1e-6).covariance(199, scaled=False).item() == pytest.approx(1e12 + 199)
    with pytest.raises(ValueError, match="do not determine"):
        chain(0).covariance(199, scaled=False)


@SOLVERS
@pytest.mark.parametrize("loss", [None, "huber"])
def test_covariance_is_nan_only_where_the_data_are(loss, solver):
    y = 0.1 * normal(2, 10)
    y[1, 0] = math.nan
    x0 = torch.zeros(2, 1, dtype=F64)
    result = least_squares(lambda b: b - y, Euclidean(1), x0, loss=loss, linear_solver=solver)
    with pytest.warns(UserWarning, match="did not converge") as seen:
        variances = result.covariance().flatten()
    assert len(seen) == 1
    assert variances[1].isnan()
    assert variances[0].item() == pytest.approx(y[0].var().item() / 10)


@SOLVERS
@pytest.mark.parametrize("shape", [(0, 3), (0,)])
def test_covariance_of_nothing(shape, solver):
    x0, manifold = torch.ones(shape, dtype=F64), Euclidean(shape[-1])
    result = least_squares(
        lambda b: b.sum(-1, keepdim=True) - normal(5), manifold, x0, linear_solver=solver
    )
    assert result.covariance().shape == (*shape, shape[-1])


def test_marginals_need_a_stack():
    result = least_squares(lambda x: x - 1, manopt.Sphere(3), vector(1, 0, 0))
    with pytest.raises(ValueError, match="joint=False"):
        result.covariance(joint=False)


def test_a_warning_of_no_gradient_points_at_the_caller():
    y = (3 + normal(5)).requires_grad_()
    with pytest.warns(UserWarning, match="not isolated") as seen:
        least_squares(lambda b: b.prod() - y, Euclidean(2), vector(1, 2), differentiable=True)
    assert seen[0].filename == __file__


@slow
@pytest.mark.parametrize(("dtype", "origin", "host"), [(F32, 1e3, True), (F64, 5e6, False)])
def test_a_free_gauge_far_from_the_origin(dtype, origin, host, monkeypatch):
    monkeypatch.setattr(_host, "CPU_IS_HOST", host)
    group, i = manopt.SpecialEuclidean(2), torch.arange(60) % 30
    j = (i + 1 + 6 * (torch.arange(60) >= 30)) % 30
    truth = group.group_exp(group.hat(2 * normal(30, 3)))
    measured = truth[j].inverse() @ truth[i] @ group.group_exp(group.hat(0.05 * normal(60, 3)))

    def edge(a, b):
        return group.vee(group.group_log(measured.to(a) @ group.inverse(a) @ b))

    def cost(x):
        return edge(x[i], x[j]).square().sum() / 2

    expected, x0 = manopt.minimize(cost, group, truth).cost.item(), truth.clone()
    x0[:, :2, 2] += origin
    result = least_squares(Residuals(edge, i, j), group, x0.to(dtype))
    assert result.success
    assert result.evaluations.grad < 40
    assert cost(result.x.double()).item() == pytest.approx(expected, 1e-2 if host else 1e-6)


def test_residuals_whose_squares_underflow_are_refused():
    with pytest.raises(ValueError, match="underflow"):
        manopt.least_squares(lambda x: 1e-170 * (x - 1), manopt.Euclidean(2), [0.0, 3.0])


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=slow)])
def test_a_column_that_vanishes_at_a_minimum_is_not_diverging(sparse):
    """The slope is a square and the data fall, so the best line is level at their mean."""
    t = torch.linspace(0, 1, 20, dtype=F64)
    y = 1 - t + 0.1 * normal(20)
    result = solve(
        lambda b: b[..., :1] + b[..., 1:] ** 2 * t - y, Euclidean(2), vector(1, 1), sparse
    )
    assert result.success
    assert result.x.flatten().tolist() == pytest.approx([y.mean().item(), 0], abs=1e-6)


@slow
def test_a_variable_that_damping_holds_back_has_not_settled():
    """Jennrich and Sampson's problem. Once x[0] is lost, the rest is a search in x[1]."""
    i = torch.arange(1, 11, dtype=F64)
    result = least_squares(
        lambda x: 2 + 2 * i - (i * x[:, None]).exp().sum(0), Euclidean(2), vector(3, 4)
    )
    rest = optimize.minimize_scalar(lambda b: float((2 + 2 * i - (i * b).exp()).square().sum() / 2))
    assert result.cost <= rest.fun * (1 + 1e-6)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_geman_mcclure_keeps_its_slope_far_out(dtype):
    squares = vector(0, 1e-20, 1, 4, 1e4, 1e9, 1e18, dtype=dtype).requires_grad_()
    manopt.losses.GemanMcClure(2)(squares).sum().backward()
    expected = [(1 + s / 4) ** -2 for s in squares.tolist()]
    assert squares.grad.tolist() == pytest.approx(expected, rel=1e-5, abs=0)


@SOLVERS
def test_a_loss_that_rejects_every_residual_is_no_success(solver):
    y, x0 = vector(0.9, 1.1, 50), vector(1.2, 20)[:, None]
    result = least_squares(
        lambda x: x - y, Euclidean(1), x0, loss=lambda s: s.clamp_max(1), linear_solver=solver
    )
    assert result.status.tolist() == [Status.CONVERGED, Status.NO_DIGITS_LEFT]
    assert result.x[0].item() == pytest.approx(1)


def test_a_loss_that_forgives_every_residual_is_a_success():
    y = vector(0.9, 1.1)
    assert least_squares(
        lambda x: x - y, Euclidean(1), y[:1], loss=lambda s: (s - 1).relu()
    ).success


@pytest.mark.parametrize("dtype", [F64, pytest.param(F32, marks=slow)])
def test_an_angle_that_autograd_cannot_see_is_no_success(dtype):
    points = normal(6, 2).to(dtype)

    def residual(x):
        cos, sin = x[0].cos().item(), x[0].sin().item()
        return (points @ x.new_tensor([[cos, -sin], [sin, cos]]) + x[1:] - points - 1).flatten()

    result = least_squares(
        residual, Euclidean(3), vector(0.5, 0, 0, dtype=dtype), max_iterations=30
    )
    assert result.status is Status.STALLED


def test_a_detached_argument_is_no_success():
    i, priors = torch.arange(4), normal(5, 2)
    terms = [
        Residuals(lambda a, b: b - a.detach() - 1, i, i + 1),
        Residuals(lambda a: a - priors, range(5)),
    ]
    assert not least_squares(terms, Euclidean(2), priors, max_iterations=20).success


def by_minpack(residual, start):
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    found = optimize.least_squares(
        lambda b: residual(torch.tensor(b)).numpy(), start, "3-point", method="lm", **tight
    )
    return torch.from_numpy(found.x)


@SPARSE
@pytest.mark.parametrize("repeats", [1, 40])
def test_a_hill_curve_passes_where_autograd_has_nan(sparse, repeats):
    """At a dose of zero the derivative by K is 0·∞ once n < 1."""
    doses = vector(0, 0.1, 0.3, 1, 3, 10, 30).repeat(repeats)

    def hill(b):
        power = (doses / b[..., 1:2]) ** b[..., 2:]
        return b[..., :1] * power / (1 + power)

    y = hill(vector(5, 0.8, 0.7)) + 0.01 * normal(len(doses))
    result = solve(lambda b: hill(b) - y, Euclidean(3), vector(4, 1, 1), sparse)
    assert result.success
    assert torch.allclose(result.x, by_minpack(lambda b: hill(b) - y, [5, 0.8, 0.7]), rtol=1e-7)
    assert result.covariance().isfinite().all()


@pytest.mark.parametrize(
    ("ends", "truth", "start"),
    [
        ((400, 700), (3, 550, 10), (1, 1, 1)),
        ((0, 10), (3, 4, 1), (1, -10, 1)),
        ((0, 10), (3, 4, 1), (1, -30, 1)),
        ((0, 10), (3, 4, 1), (1, 8, 3)),
    ],
    ids=str,
)
def test_a_peak_succeeds_only_if_it_is_found(ends, truth, start):
    t = torch.linspace(*ends, 100, dtype=F64)

    def peak(b):
        return b[0] * (-(((t - b[1]) / b[2]) ** 2) / 2).exp()

    y = peak(vector(*truth))
    result = least_squares(lambda b: peak(b) - y, Euclidean(3), vector(*start), max_iterations=300)
    found = torch.allclose(result.x.abs(), vector(*truth))
    assert result.success == found
    assert found or not ends[0] < start[1] < ends[1]


@pytest.mark.parametrize("shift", [0, 100])
def test_an_ill_conditioned_fit_does_not_depend_on_its_origin(shift):
    """Meyer's model of a thermistor, from his start, with data that it fits exactly."""
    t, truth = 45 + 5 * torch.arange(1, 17, dtype=F64), vector(0.0056, 6181, 345)

    def model(b):
        return b[0] * (b[1] / (t + b[2])).exp()

    start = vector(0.02, 4000, 250) + shift
    result = least_squares(lambda b: model(b - shift) - model(truth), Euclidean(3), start)
    assert result.success
    assert torch.allclose(result.x - shift, truth, rtol=1e-6)


@pytest.mark.parametrize("origin", [0, 1])
def test_a_singular_minimum_is_a_prompt_success(origin):
    result = least_squares(lambda b: powell(b - origin), Euclidean(4), vector(3, -1, 0, 1) + origin)
    assert result.success
    assert result.iterations < 100
    assert (result.x - origin).norm() <= min(10 * result.error, 1e-5)


def test_single_abscissae_give_a_success_at_their_accuracy():
    """A number in float64 times a vector in float32 is in float32."""
    t = torch.linspace(0, 4, 50, dtype=F32)
    y = 3 * (-0.7 * t.double()).exp() + 0.01 * normal(50)
    result = least_squares(lambda b: b[0] * (-b[1] * t).exp() - y, Euclidean(2), vector(1, 1))
    expected = by_minpack(lambda b: b[0] * (-b[1] * t.double()).exp() - y, [3, 0.7])
    assert result.success
    assert result.iterations < 30
    assert (result.x - expected).norm() <= min(10 * result.error, 1e-5)


def test_a_class_that_acts_as_euclidean_space_is_solved_as_that():
    class Plane(manopt.Manifold):
        shape, dim = (2,), 2

        def project(self, x):
            return x

        def to_tangent(self, x, a):
            return a

    t, units = torch.linspace(0, 4, 30, dtype=F64), vector(1e9, 1e-9)
    y = 3 * (-0.7 * t).exp() + 0.01 * normal(30)

    def residual(b):
        return b[0] / units[0] * (-b[1] / units[1] * t).exp() - y

    ours, flat = (least_squares(residual, space, units) for space in (Plane(), Euclidean(2)))
    assert ours.success
    assert torch.allclose(ours.x, by_minpack(lambda b: residual(b * units), [3, 1]) * units, atol=0)
    assert torch.equal(ours.covariance(), flat.covariance())


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("tol", [None, 1e-2])
def test_the_error_bounds_the_distance_to_the_minimum(dtype, tol):
    """Each problem has a Jacobian of another condition, and residuals orthogonal to it at x."""
    q, x = torch.linalg.qr(normal(30, 12, 5)).Q, 1 + normal(30, 4).abs()
    spectra = 10 ** -(torch.linspace(0, 2, 30)[:, None] * torch.linspace(0, 1, 4))
    a = q[..., :4] * spectra[:, None] @ torch.linalg.qr(normal(30, 4, 4)).Q
    y = (a @ x.log()[..., None])[..., 0] + 0.1 * q[..., 4]
    a, y = a.to(dtype), y.to(dtype)
    best = torch.linalg.lstsq(a.double(), y.double()[..., None]).solution[..., 0].exp()
    result = least_squares(
        lambda b: (a @ b.log()[..., None])[..., 0] - y,
        *(Euclidean(4), torch.ones(30, 4, dtype=dtype)),
        tol=tol,
    )
    ratios = (result.x - best).norm(dim=-1) / result.error
    assert result.success.all()
    assert ratios.max() <= 10
    assert ratios.median() >= 0.01


def test_a_rate_that_leaps_far_along_a_plateau_is_no_success():
    """Box's problem, from a hundred times its usual start."""
    t = torch.arange(1, 11, dtype=F64) / 10
    y = (-t).exp() - (-10 * t).exp()
    result = least_squares(
        lambda b: (-t * b[0]).exp() - (-t * b[1]).exp() - b[2] * y,
        *(Euclidean(3), vector(0, 1000, 2000)),
    )
    assert result.cost < 1e-20 or result.status is Status.DIVERGING


def curved_valley(softness, constant):
    """Its floor is the parabola x₀ = x₁², and the minimum is at (1, 1)."""

    def residual(x):
        return torch.stack([x[0] - x[1] ** 2, softness * (x[1] - 1), 0 * x[0] + constant])

    return least_squares(residual, Euclidean(2), torch.tensor([4.5, -2.0], dtype=F64))


@pytest.mark.parametrize("softness", [1e-4, 1e-6])
def test_repeated_corrections_follow_a_narrow_valley_in_long_steps(softness):
    result = curved_valley(softness, 0)
    assert result.success
    assert result.iterations < 60
    assert (result.x - 1).abs().max() < 1e-7


def test_the_end_of_a_valley_is_found_where_the_hessian_has_no_digits_left():
    assert (curved_valley(1e-8, 0).x - 1).abs().max() < 1e-7


@pytest.mark.parametrize("softness", [1e-5, 3e-6, 1e-6])
def test_a_valley_is_followed_although_a_constant_residual_dwarfs_its_fall(softness):
    result = curved_valley(softness, 3)
    assert result.success
    assert (result.x - 1).abs().max() < 1e-7
