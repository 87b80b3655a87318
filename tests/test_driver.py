"""What the driver and the Newton test promise for every method and stopping rule."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import F64, close

import manopt
from manopt import Euclidean, Product, Sphere, Status, minimize
from manopt.solvers import LBFGS, NewtonTest, State, Stopping, Verdict, _algebra
from manopt.solvers.newton import _lanczos

WEIGHTS = torch.tensor([1.0, 3, 10, 30], dtype=F64)
START = torch.zeros(4, dtype=F64)


def bowl(x):
    """Not a quadratic, which one Newton step would solve."""
    return (WEIGHTS * ((x - 1) ** 2 + (x - 1) ** 4)).sum(-1)


@dataclass(frozen=True)
class Below(Stopping):
    target: float
    status: Status = Status.CONVERGED

    def judge(self, problem, state, running):
        return Verdict(state.here.cost <= self.target, self.status)


def solve(stopping, start=START, **options):
    return minimize(bowl, Euclidean(4), start, method=LBFGS(stopping=stopping), **options)


def test_either_rule_ends_a_problem():
    early, late = solve(NewtonTest() | Below(0.1)), solve(Below(-1) | NewtonTest())
    assert early.success
    assert early.history.cost[-2] > 0.1 >= early.cost
    assert late.status == Status.CONVERGED
    close(late.x, START + 1, 1e-10)


def test_both_rules_must_see_a_success_and_one_a_failure():
    both = solve(Below(0.1) & NewtonTest())
    assert both.status == Status.CONVERGED
    close(both.x, START + 1, 1e-10)
    assert solve(NewtonTest() & Below(0.1, Status.STALLED)).status == Status.STALLED
    assert solve(NewtonTest() & Below(-1)).status == Status.STALLED


def test_combined_rules_judge_each_problem_of_a_batch():
    offsets = torch.tensor([0.0, 5], dtype=F64)
    solver = LBFGS(stopping=(Below(-1) | Below(0.1)) | NewtonTest())
    result = minimize(lambda x: bowl(x) + offsets, Euclidean(4), START.expand(2, 4), method=solver)
    assert result.success.all()
    assert 1e-6 < result.cost[0] <= 0.1
    close(result.x[1], START + 1, 1e-10)


def test_a_rule_that_never_ends_gets_gtol_the_limits_and_stagnation():
    assert solve(Below(-1), gtol=1e-2).grad_norm > 1e-8
    assert solve(Below(-1), gtol=1e-2).success
    assert solve(Below(-1), max_iterations=3).status == Status.MAX_ITERATIONS
    stagnant = solve(Below(-1))
    assert stagnant.status == Status.STALLED
    assert stagnant.iterations < 500


@pytest.mark.parametrize("options", [{"gtol": 1e-2}, {"method": LBFGS(stopping=Below(1e-3))}])
@pytest.mark.parametrize("n", [4, 300])
def test_an_ending_by_something_else_has_an_error_too(options, n):
    weights = torch.linspace(1, 30, n, dtype=F64)
    start = torch.zeros(n, dtype=F64)
    result = minimize(
        lambda x: weights @ (2 * (x - 1)).cosh().sub(1), Euclidean(n), start, **options
    )
    assert 0.5 < result.error / (result.x - 1).norm() < 2


def test_the_error_is_unknown_at_a_limit_and_without_gradients():
    assert minimize(bowl, Euclidean(4), START, max_iterations=2).error == torch.inf
    assert minimize(bowl, Euclidean(4), START + 1, method="nelder-mead").error == torch.inf


def test_the_repr_says_how_accurate_and_how_dear():
    result = minimize(bowl, Euclidean(4), START.float())
    text = repr(result)
    assert f"error        {result.error:.1e}" in text
    assert "LBFGS in float32" in text
    assert f"{result.evaluations.cost} cost" in text
    assert f"{result.time:.3g} s" in text
    assert str(result.status) == f"{result.status}" == "CONVERGED"
    assert repr(pickle.loads(pickle.dumps(result))) == text


def test_a_lanczos_basis_too_large_to_keep_is_made_anew(monkeypatch):
    weights, start = torch.linspace(2, 1000, 3000, dtype=F64), Sphere(3000).random_point(dtype=F64)
    weights[0] = 1

    def run():
        return minimize(lambda x: weights @ x**2, Sphere(3000), start)

    kept = run()
    monkeypatch.setattr(_lanczos, "MOST_NUMBERS", 40 * 3000)
    remade = run()
    assert 1.5 < remade.evaluations.hessp / kept.evaluations.hessp < 2.2
    assert remade.status == Status.CONVERGED
    assert remade.x[1:].norm() <= 10 * remade.error < 1e-7


@pytest.mark.parametrize(
    "manifold",
    [
        manopt.Stiefel(5, 2, metric="canonical"),
        manopt.Grassmann(4, 2, field="complex"),
        manopt.SpecialEuclidean(3),
        manopt.SPD(3),
        manopt.Symmetric(3),
        manopt.Positive(3),
        manopt.Lorentz(3),
        manopt.FixedRank(4, 3, 2),
        Product((Sphere(3), Euclidean(2), manopt.Simplex(3)), weights=(2, 5, 0.1)),
    ],
    ids=repr,
)
def test_the_basis_of_a_problem_is_orthonormal(manifold):
    seen = []

    class Looks(manopt.Solver):
        def step(self, problem, state, active):
            seen.extend(map(problem.to_point, problem.basis(state.here.x)))
            return State(state.here)

    x, y = (manifold.random_point(dtype=F64) for _ in range(2))
    parts = (lambda a: a) if isinstance(x, tuple) else (lambda a: [a])

    def cost(x):
        return sum((a - b).abs().square().sum() for a, b in zip(parts(x), parts(y), strict=True))

    minimize(cost, manifold, x, method=Looks(), max_iterations=1)
    assert all(manifold.is_tangent(x, v) for v in seen)
    gram = torch.tensor([[manifold.inner(x, u, v) for u in seen] for v in seen], dtype=F64)
    close(gram, torch.eye(manifold.dim, dtype=F64), 1e-10)


def test_solvers_that_a_release_pickled_still_solve():
    stored = pickle.loads((Path(__file__).parent / "fixtures/solvers_9dfff68.pickle").read_bytes())
    assert stored["lbfgs"] == LBFGS(memory=7)
    for name, solver in stored.items():
        penalty = manopt.penalties.L1(1e-9) if name == "proximal-gradient" else None
        result = minimize(bowl, Euclidean(4), START, method=solver, penalty=penalty)
        assert result.success
        close(result.x, START + 1, 1e-6)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "manifold",
    [
        Euclidean(6),
        manopt.Stiefel(4, 2),
        manopt.SPD(3),
        Product([Sphere(3), Euclidean(2), manopt.SPD(2)]),
    ],
    ids=repr,
)
def test_numpy_and_torch_take_the_same_steps(manifold, batch, monkeypatch):
    torch.manual_seed(0)
    start, target = (manifold.random_point(*batch, dtype=torch.float64) for _ in range(2))

    def cost(x):
        pairs = zip(x, target, strict=True) if isinstance(x, tuple) else [(x, target)]
        return sum((a - b).cosh().flatten(len(batch)).sum(-1) for a, b in pairs)

    def descent():
        return minimize(cost, manifold, start, max_iterations=4).history

    by_numpy = descent()
    monkeypatch.setattr(_algebra, "_MOST_NUMBERS", 0)
    by_torch = descent()
    assert len(by_numpy) == 5
    torch.testing.assert_close(by_numpy.cost, by_torch.cost, rtol=1e-7, atol=0)
    torch.testing.assert_close(by_numpy.grad_norm, by_torch.grad_norm, rtol=1e-4, atol=1e-9)
