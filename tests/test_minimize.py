"""`minimize`: right answers, honest endings, and the hard cases for every method."""

import itertools
import math
import pickle
import time

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    F64,
    MANIFOLDS,
    Cylinder,
    close,
    each,
    invariants,
    is_open,
    leaves,
    minus,
    over,
    same,
    scaled,
    size,
    wavy_cost,
)

import manopt
from manopt import (
    Euclidean,
    Orthogonal,
    Product,
    SpecialOrthogonal,
    Sphere,
    Status,
    minimize,
)
from manopt.solvers._inverse_hessian import InverseHessian

SMOOTH = ["lbfgs", "cg", "gradient-descent", "trust-regions"]
DIRECT = ["nelder-mead", "particle-swarm"]
with_gradients = pytest.mark.parametrize("method", SMOOTH)
SWARM = pytest.param("particle-swarm", marks=pytest.mark.slow)
every_method = pytest.mark.parametrize("method", [*SMOOTH, "nelder-mead", SWARM])

SPHERE, DIAGONAL = Sphere(4), torch.tensor([1.0, 2, 4, 7], dtype=F64)
START, BOTTOM = torch.full((4,), 0.5, dtype=F64), torch.eye(4, dtype=F64)[0]


def two_quickly(methods):
    """A test for each method, of which the quick run takes L-BFGS and trust regions."""
    quick = ("lbfgs", "trust-regions")
    cases = [pytest.param(m, marks=[pytest.mark.slow] * (m not in quick)) for m in methods]
    return pytest.mark.parametrize("method", cases)


def rayleigh(x):
    return (DIAGONAL.to(x) * x * x).sum(-1)


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def accuracy(method, dtype=F64):
    if dtype == F64:
        return 1e-8 if method in SMOOTH else 1e-6
    return 1e-4 if method in SMOOTH else 5e-3


def squared_gap(manifold, x, y):
    pairs = zip(invariants(manifold, x), invariants(manifold, y), strict=True)
    return sum((a - b).square().sum(-1) for a, b in pairs)


def seeded():
    return torch.Generator().manual_seed(0)


@two_quickly(SMOOTH + DIRECT)
@over(MANIFOLDS)
def test_finds_the_nearest_point_on_every_manifold(method, manifold, device):
    if method in DIRECT and (
        getattr(manifold, "retraction", "polar") != "polar" or manifold.dim > 8
    ):
        pytest.skip("slow, and adds nothing to the smaller cases")
    target = manifold.random_point(dtype=F64, device=device)
    away = scaled(0.3 if is_open(manifold) else 1, manifold.random_tangent(target))
    start = manifold.retract(target, away)

    def cost(x):
        return squared_gap(manifold, x, target)

    iterates = []
    result = minimize(
        cost, manifold, start, method=method, callback=lambda i, x, _: iterates.append(x)
    )
    assert result.success
    assert cost(result.x) < accuracy(method) ** 2
    assert manifold.contains(each(lambda *xs: torch.stack(xs), *iterates)).all()


@two_quickly(SMOOTH)
@over(MANIFOLDS)
@pytest.mark.slow
def test_ends_at_a_stationary_point_of_a_rough_landscape(method, manifold, dtype):
    start = manifold.random_point(3, dtype=dtype)
    wavy = wavy_cost(manifold, start)

    def cost(x):
        # On an open manifold the ripples must be too small to put the minimum on the edge.
        return wavy(x) / (200 if is_open(manifold) else 1) + squared_gap(manifold, x, start) / 10

    result = minimize(cost, manifold, start, method=method)
    assert result.success.all()
    assert (result.cost < cost(start)).all()
    grad = manifold.riemannian_gradient(result.x, manopt.gradient(cost)(result.x))
    assert size(grad) < 10 * accuracy(method, dtype)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lbfgs", {}),
        ("lbfgs", {"memory": 1}),
        ("gradient-descent", {}),
        ("trust-regions", {}),
        ("nelder-mead", {}),
        ("cg", {"restart": 3}),
        ("cg", {"restart": None}),
        *(
            ("cg", {"beta": beta})
            for beta in (
                "polak-ribiere",
                "hestenes-stiefel",
                "liu-storey",
                "fletcher-reeves",
                "dai-yuan",
            )
        ),
    ],
    ids=str,
)
def test_rosenbrock(method, options):
    result = minimize(rosenbrock, Euclidean(2), [-1.2, 1], method=method, **options)
    assert result.success
    close(result.x, torch.ones(2, dtype=F64), 1e-6)
    assert result.iterations < (100 if method in ("lbfgs", "trust-regions", "cg") else 2000)


def test_armijo_steps():
    close(
        minimize(rayleigh, SPHERE, START, method="gradient-descent", step="armijo").x, BOTTOM, 1e-8
    )


@settings(max_examples=15)
@given(st.sampled_from(SMOOTH), st.integers(2, 12), st.floats(0, 3), st.integers(0, 1000))
def test_quadratics_against_a_linear_solve(method, n, decades, seed):
    torch.manual_seed(seed)
    q = Orthogonal(n).random_point(dtype=F64)
    a, b = q * torch.logspace(0, decades, n, dtype=F64) @ q.T, torch.randn(n, dtype=F64)
    result = minimize(
        lambda x: x @ a @ x / 2 - b @ x, Euclidean(n), torch.zeros(n, dtype=F64), method=method
    )
    assert result.success
    close(result.x, torch.linalg.solve(a, b), 1e-6)


@pytest.mark.parametrize(("points", "energy"), [(12, 49.165253058), (32, 412.261274651)])
@with_gradients
def test_thomsons_problem(points, energy, method):
    first, second = torch.triu_indices(points, points, 1)
    start = Sphere(3).random_point(4, points, dtype=F64)
    result = minimize(
        lambda x: (1 / (x[:, first] - x[:, second]).norm(dim=-1)).sum(-1),
        Sphere(3),
        start,
        method=method,
    )
    assert result.success.tolist() == [True] * 4
    assert result.cost.min().item() == pytest.approx(energy, abs=1e-9)


@every_method
@pytest.mark.parametrize("factor", [1e-10, 1e10])
def test_the_scale_of_the_cost_does_not_matter(method, factor, dtype):
    plain, scaled = (
        minimize(
            lambda x, c=c: c * rayleigh(x),
            SPHERE,
            START.to(dtype),
            method=method,
            generator=seeded(),
        )
        for c in (1, factor)
    )
    assert scaled.success
    assert scaled.x.dtype == scaled.cost.dtype == dtype
    close(scaled.x.abs(), BOTTOM.to(dtype), accuracy(method, dtype))
    assert abs(scaled.iterations - plain.iterations) <= 2 + 0.3 * plain.iterations


@with_gradients
@pytest.mark.parametrize("offset", [-1.0, 1e12])
def test_a_constant_in_the_cost_does_not_matter(method, offset):
    close(
        minimize(lambda x: rayleigh(x) + offset, SPHERE, START, method=method).x.abs(), BOTTOM, 1e-8
    )


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
def test_a_far_start_and_a_flat_valley_end_no_run_early(method):
    far = minimize(lambda x: (x - 1).cosh().sum(), Euclidean(2), [80.0, -30], method=method)
    close(far.x, torch.ones(2, dtype=F64), 1e-8)
    weights = torch.tensor([1, 1e-12], dtype=F64)
    flat = minimize(lambda x: (weights * (x - 1) ** 2).sum(), Euclidean(2), [2.0, 3], method=method)
    close(flat.x, torch.ones(2, dtype=F64), 1e-6)


@every_method
@pytest.mark.parametrize("cost", [lambda x: rayleigh(x) * math.nan, lambda x: math.inf])
def test_a_cost_that_is_not_finite_at_the_start(method, cost):
    result = minimize(cost, SPHERE, START, method=method)
    assert (result.status, result.success, result.iterations) == (Status.NON_FINITE, False, 0)
    same(result.x, START)


@every_method
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_backs_off_from_trial_points_that_are_not_finite(method, bad):
    outside = []

    def cost(x):
        outside.append(bool(x < 0.19))
        return torch.where(x < 0.19, bad, (0.001 + (x - 0.2) ** 2).sqrt())

    result = minimize(cost, Euclidean(), 3.0, method=method)
    assert any(outside)
    assert result.success
    assert result.x.item() == pytest.approx(0.2, abs=1e-6)


@every_method
def test_an_optimal_or_warm_start(method, dtype):
    solved = minimize(rayleigh, SPHERE, START.to(dtype), method=method)
    for start in (BOTTOM.to(dtype), solved.x):
        again = minimize(rayleigh, SPHERE, start, method=method)
        assert again.success
        close(again.x.abs(), start.abs(), accuracy(method, dtype))
        assert method in DIRECT or again.iterations == 0


@with_gradients
def test_the_rounding_floor_is_a_success(method, dtype):
    q = Orthogonal(4).random_point(dtype=dtype)
    result = minimize(lambda x: rayleigh(q @ x), SPHERE, START.to(dtype), method=method, tol=0)
    assert result.success
    close((q @ result.x).abs(), BOTTOM.to(dtype), 1000 * torch.finfo(dtype).eps)
    assert result.iterations < 100
    assert (
        minimize(lambda x: rayleigh(q @ x), SPHERE, result.x, method=method, tol=0).iterations <= 1
    )


@with_gradients
def test_a_looser_tolerance_ends_sooner(method):
    loose, tight = (
        minimize(rayleigh, SPHERE, START, method=method, tol=tol) for tol in (1e-2, None)
    )
    assert loose.success
    assert loose.iterations < tight.iterations
    close(loose.x.abs(), BOTTOM, 0.1)


@with_gradients
def test_a_wrong_gradient_is_no_success(method):
    wrong = minimize(rayleigh, SPHERE, START, method=method, grad=lambda x: -DIAGONAL * x)
    assert wrong.status == Status.STALLED
    assert "check_gradient" in wrong.message


@pytest.mark.parametrize("method", DIRECT)
def test_a_cost_with_no_gradient(method):
    def cost(x):
        return float(np.abs(x.numpy() - [0.6, 0, 0.8]).max())

    result = minimize(cost, Sphere(3), [0.0, 1, 0], method=method)
    assert result.success
    assert result.cost < 1e-6
    assert result.grad_norm.isnan()


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("by_hand", [False, True])
def test_trust_regions_escape_a_saddle_or_a_maximum(axis, by_hand, dtype):
    grad = (lambda x: 2 * DIAGONAL.to(x) * x) if by_hand else None
    result = minimize(
        rayleigh, SPHERE, torch.eye(4, dtype=dtype)[axis], method="trust-regions", grad=grad
    )
    assert result.success
    close(result.x.abs(), BOTTOM.to(dtype), accuracy("trust-regions", dtype))


def test_trust_regions_find_one_weak_way_down_among_many_ways_up():
    values = torch.cat([torch.tensor([0.99]), torch.linspace(1, 50, 299)]).double()
    result = minimize(
        lambda x: values @ x**2, Sphere(300), torch.eye(300, dtype=F64)[1], method="trust-regions"
    )
    assert result.cost.item() == pytest.approx(values[0].item(), abs=1e-12)


@every_method
def test_a_linear_or_constant_cost(method):
    close(
        minimize(lambda x: -x @ DIAGONAL, SPHERE, START, method=method).x,
        DIAGONAL / DIAGONAL.norm(),
        accuracy(method),
    )
    assert minimize(lambda x: 0 * x.sum(), SPHERE, START, method=method).success


@every_method
@pytest.mark.parametrize("limit", [0, 1, 2])
def test_exactly_so_many_iterations(method, limit):
    result = minimize(rayleigh, SPHERE, START, method=method, max_iterations=limit)
    assert (result.status, result.iterations, len(result.history)) == (
        Status.MAX_ITERATIONS,
        limit,
        limit + 1,
    )
    assert torch.equal(result.x, START) == (limit == 0)
    assert not result.success


@every_method
def test_a_limit_on_time(method, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    result = minimize(rayleigh, SPHERE, START, method=method, max_time=5)
    assert result.status == Status.MAX_TIME
    assert result.iterations == 2  # An iteration reads the clock twice.


@every_method
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_with_no_start_both_components_of_the_orthogonal_group_are_searched(method, sign):
    a = torch.randn(4, 4, dtype=F64)
    a[0] *= sign * a.det().sign()
    u, _, vh = torch.linalg.svd(a)
    result = minimize(lambda q: (q - a).square().sum(), Orthogonal(4), method=method)
    close(result.x, u @ vh, 10 * accuracy(method))
    assert len(result.history) == result.iterations + 1
    assert result.history[-1].cost == result.cost


def test_with_no_start_a_batch_picks_its_components_one_by_one():
    a = torch.randn(20, 3, 3, dtype=F64)
    result = minimize(lambda q: (q - a).square().sum((-2, -1)), Orthogonal(3))
    close(result.x, Orthogonal(3).project(a), 1e-8)
    same(result.history.cost[-1], result.cost)


@pytest.mark.parametrize("cost", [lambda x, a: x @ a.diag() @ x, lambda x, a: (a * x * x).sum()])
def test_with_no_start_the_dtype_is_the_costs(cost, dtype, device):
    result = minimize(lambda x: cost(x, DIAGONAL.to(device, dtype)), SPHERE, device=device)
    assert result.x.dtype == dtype
    assert result.cost.item() == pytest.approx(1, abs=1e-6)


@every_method
def test_history_callback_and_result_agree(method, capsys):
    seen = []
    result = minimize(
        rayleigh, SPHERE, START, method=method, callback=lambda *given: seen.append(given)
    )
    history = result.history
    assert [i for i, _, _ in seen] == list(range(result.iterations))
    close(history.cost, rayleigh(torch.stack([START, *(x for _, x, _ in seen)])))
    same(torch.stack([entry.cost for _, _, entry in seen]), history.cost[1:])
    same((seen[-1][1], history[-1].cost), (result.x, result.cost))
    assert history.cost.diff().max() < 1e-14
    assert history.time.diff().min() >= 0
    if method in SMOOTH:
        close(history.grad_norm[0], SPHERE.to_tangent(START, 2 * DIAGONAL * START).norm())
    assert tuple(capsys.readouterr()) == ("", "")
    assert "CONVERGED" in repr(pickle.loads(pickle.dumps(result)))


@every_method
def test_stopping_and_interrupting_lose_nothing(method):
    def run(callback):
        return minimize(
            rayleigh, SPHERE, START, method=method, callback=callback, generator=seeded()
        )

    def interrupt(i, x, entry):
        if i == 1:
            raise KeyboardInterrupt

    stopped = run(lambda i, x, entry: i == 1)
    assert (stopped.status, stopped.iterations) == (Status.STOPPED, 2)
    with pytest.raises(KeyboardInterrupt) as caught:
        run(interrupt)
    same((caught.value.x, caught.value.result.cost), (stopped.x, stopped.cost))


@pytest.mark.filterwarnings("ignore:IProgress not found")
def test_a_progress_bar(capsys):
    result = minimize(rayleigh, SPHERE, START, progress=True)
    assert f"{result.iterations}step" in capsys.readouterr().err


@every_method
def test_each_problem_of_a_batch_equals_its_solo_run_whatever_its_neighbours_do(method, device):
    weights = (torch.rand(2, 3, 4, dtype=F64) + torch.arange(4)).to(device)
    weights[0, 1], weights[1, 0], weights[1, 1] = (
        math.nan,
        1e9 * weights[1, 0],
        1e-9 * weights[1, 1],
    )
    start = SPHERE.random_point(2, 3, dtype=F64, device=device)
    start[1, 2] = BOTTOM

    def solve(index):
        return minimize(
            lambda x: (weights[index] * x * x).sum(-1),
            SPHERE,
            start[index],
            method=method,
            generator=seeded(),
        )

    together = solve(...)
    assert together.success.tolist() == [[True, False, True], [True, True, True]]
    assert together.history.cost.shape == (together.iterations.max() + 1, 2, 3)
    assert "1 of 6: The cost" in together.message
    assert "5 of 6 converged" in repr(together)
    for index in itertools.product(range(2), range(3)):
        alone = solve(index)
        close(together.x[index], alone.x, accuracy(method))
        assert together.status[index] == alone.status
        assert abs(together.iterations[index] - alone.iterations) <= (
            1 if method in SMOOTH else 0.3 * alone.iterations
        )


@with_gradients
def test_a_thousand_rotations(method, dtype):
    a, manifold = torch.randn(1000, 3, 3, dtype=dtype), SpecialOrthogonal(3)
    result = minimize(
        lambda q: -(q * a).sum((-2, -1)),
        manifold,
        manifold.random_point(1000, dtype=dtype),
        method=method,
    )
    assert result.success.all()
    close(result.cost, -(manifold.project(a) * a).sum((-2, -1)), 100 * torch.finfo(dtype).eps)


@every_method
def test_an_empty_batch_and_a_manifold_of_no_dimension(method):
    assert minimize(rayleigh, SPHERE, START.expand(0, 4), method=method).x.shape == (0, 4)
    assert minimize(lambda x: x.sum(), Sphere(1), method=method).x.item() == -1


@with_gradients
def test_a_numpy_cost_with_a_sparse_matrix(method):
    path = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (12, 12), format="csr")
    result = minimize(
        lambda x: x.numpy() @ path @ x.numpy(),
        Sphere(12),
        method=method,
        grad=lambda x: 2 * path @ x.numpy(),
        hessp=lambda x, v: 2 * path @ v.numpy(),
    )
    assert result.cost.item() == pytest.approx(2 - 2 * math.cos(math.pi / 13), abs=1e-14)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return rosenbrock(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * manopt.gradient(rosenbrock)(ctx.saved_tensors[0])


def test_trust_regions_take_differences_where_there_is_no_second_derivative():
    hidden = minimize(
        lambda x: OnceDifferentiable.apply(x) + 0 * x @ x,
        Euclidean(2),
        [-1.2, 1],
        method="trust-regions",
    )
    close(hidden.x, torch.ones(2, dtype=F64), 1e-7)
    assert hidden.iterations < 50
    group = SpecialOrthogonal(3)
    x, y = group.random_point(2, dtype=F64)
    middle = minimize(
        lambda z: group.dist(z, x) ** 2 + group.dist(z, y) ** 2, group, x, method="trust-regions"
    )
    close(middle.x, group.exp(x, group.log(x, y) / 2), 1e-8)


def test_hessian_products_share_one_graph_and_a_preconditioner_saves_them():
    weights, calls = torch.logspace(0, 5, 60, dtype=F64), {"cost": 0, "hessp": 0}

    def cost(x):
        calls["cost"] += 1
        return weights @ (x - 1) ** 2

    def hessp(x, v):
        calls["hessp"] += 1
        return 2 * weights * v

    def solve(**options):
        calls.update(cost=0, hessp=0)
        result = minimize(
            cost, Euclidean(60), torch.zeros(60, dtype=F64), method="trust-regions", **options
        )
        close(result.x, torch.ones(60, dtype=F64), 1e-7)
        return dict(calls)

    plain = solve(hessp=hessp)
    assert solve()["cost"] < plain["hessp"] / 4
    assert solve(hessp=hessp, preconditioner=lambda x, v: v / weights)["hessp"] < plain["hessp"] / 3


def test_lbfgs_survives_zero_and_negative_curvature():
    def huber_in_a_dip(x):
        return torch.nn.functional.huber_loss(x, torch.zeros_like(x)) - (-x.square().sum()).exp()

    close(minimize(huber_in_a_dip, Euclidean(2), [40.0, -7]).x, torch.zeros(2, dtype=F64), 1e-9)


def test_a_solve_leaves_its_surroundings_alone():
    weight = DIAGONAL.clone().requires_grad_()
    derived, start = 2 * weight, torch.nn.Parameter(START.clone())
    with torch.no_grad(), torch.autocast("cpu"):
        result = minimize(lambda x: derived @ x**2, SPHERE, start)
    assert (weight.grad, start.grad, result.x.requires_grad) == (None, None, False)
    same(start.data, START)
    with torch.inference_mode():
        close(minimize(rayleigh, SPHERE, START.clone()).x, result.x, 1e-8)


def test_the_factors_of_a_product_may_differ_in_size_and_count():
    manifold = Product({"points": Cylinder(), "far": Euclidean(2)})
    target = {
        "points": Cylinder().random_point(5, dtype=F64),
        "far": torch.tensor([1e4, -3e4], dtype=F64),
    }
    start = {"points": Cylinder().project(target["points"] + 0.5), "far": [0, 0]}
    result = minimize(
        lambda x: sum(a.square().sum() for a in leaves(minus(x, target))), manifold, start
    )
    close(result.x, target, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: minimize(rayleigh, SPHERE, method="bfgs"), ValueError, "method must be one of"),
        (
            lambda: minimize(rayleigh, SPHERE, beta="x"),
            TypeError,
            r"no option 'beta'.*\['memory'\]",
        ),
        (
            lambda: minimize(rayleigh, SPHERE, method="cg", beta="x"),
            ValueError,
            "beta must be one of",
        ),
        (lambda: minimize(SPHERE, rayleigh), TypeError, "manifold must be a Manifold"),
        (lambda: minimize(None, SPHERE), TypeError, "cost must be callable"),
        (lambda: minimize(rayleigh, SPHERE, tol=-1), ValueError, "tol must be"),
        (lambda: minimize(rayleigh, SPHERE, max_iterations=-1), ValueError, "max_iterations must"),
        (lambda: minimize(rayleigh, SPHERE, 2 * START), ValueError, "x0 is not on Sphere"),
        (lambda: minimize(rayleigh, SPHERE, START.half()), TypeError, "float32 or all float64"),
        (lambda: minimize(lambda x: x, SPHERE, START), ValueError, r"cost\(x\) has shape \(4,\)"),
        (lambda: minimize(lambda x: None, SPHERE, START), TypeError, r"cost\(x\) must be"),
        (lambda: minimize(lambda x: 1j * x[0], SPHERE, START), TypeError, "must be real"),
        (lambda: minimize(lambda x: x[0].item(), SPHERE, START), ValueError, "give grad="),
        (lambda: minimize(rayleigh, SPHERE, START, grad=sum), ValueError, r"grad\(x\) must have"),
        (
            lambda: minimize(rayleigh, SPHERE, method="nelder-mead", grad=abs),
            ValueError,
            "no gradient",
        ),
        (
            lambda: minimize(lambda x: (x @ x.T).exp().sum(-1), SPHERE, SPHERE.random_point(5)),
            ValueError,
            "its own problem's point alone",
        ),
        (
            lambda: minimize(
                rayleigh, SPHERE, START, method="trust-regions", preconditioner=lambda x, v: -v
            ),
            ValueError,
            "positive definite",
        ),
    ],
)
def test_a_wrong_call_is_an_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@with_gradients
def test_a_batch_can_be_warm_started(method, dtype):
    a, b = torch.randn(8, 20, 3, dtype=dtype), torch.randn(8, 20, 1, dtype=dtype)

    def cost(x):
        return (a @ x - b).square().sum((-2, -1))

    solved = minimize(cost, Euclidean(3, 1), method=method)
    close(solved.x, torch.linalg.lstsq(a, b).solution, accuracy(method, dtype))
    assert not minimize(cost, Euclidean(3, 1), solved.x, method=method).iterations.any()


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
@pytest.mark.parametrize(
    ("cost", "start", "least"),
    [
        (lambda x: 1e6 * (x[0] - 1) ** 2 + (x[1] - 2) ** 2, [1.0, 1], 0),
        (lambda x: ((x * 1e7 - 1) ** 2).sum(), [0.0, 0], 0),
        (lambda x: x.cosh().sum(), [60.0, 1], 2),
    ],
)
def test_badly_scaled_float32_costs_succeed_only_at_the_minimum(method, cost, start, least):
    result = minimize(cost, Euclidean(2), torch.tensor(start), method=method)
    assert result.success == (result.cost < least + 0.05)


@two_quickly(SMOOTH + DIRECT)
@pytest.mark.parametrize("cost", [lambda x: x[0] + x[1] ** 2, lambda x: x.sum()])
@pytest.mark.slow
def test_an_unbounded_cost_never_succeeds(method, cost, dtype):
    start = torch.ones(2, dtype=dtype)
    assert not minimize(cost, Euclidean(2), start, method=method, max_iterations=150).success


@with_gradients
def test_float32_eigenproblems_whose_cost_cancels(method):
    b = torch.randn(200, 8, 8)
    b = b @ b.mT
    result = minimize(
        lambda x: (x[:, None] @ b @ x[..., None]).flatten(),
        Sphere(8),
        Sphere(8).random_point(200),
        method=method,
    )
    assert result.success.all()
    close(result.cost, torch.linalg.eigvalsh(b)[:, 0], 1e-4)


@pytest.mark.parametrize("manifold", [manopt.Stiefel(12, 3), manopt.Grassmann(60, 4)], ids=repr)
def test_a_small_hessian_preconditions_lbfgs(manifold, monkeypatch):
    n, p = manifold.shape
    weights, start = torch.linspace(1, 2, n, dtype=F64)[:, None], manifold.random_point(dtype=F64)

    def solve():
        return minimize(lambda x: (weights * x * x).sum(), manifold, start)

    quick = solve()
    monkeypatch.setattr(InverseHessian, "pays", staticmethod(lambda hessian: False))
    plain = solve()
    assert quick.success
    assert quick.x[p:].norm() < 1e-9
    assert quick.iterations < 0.8 * plain.iterations
