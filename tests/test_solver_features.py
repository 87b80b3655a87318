"""What `minimize` offers beside its verdict: derivatives, counts, spectra, and a solver's parts."""

import ast
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from support import F64, close, same
from torch.overrides import TorchFunctionMode

import manopt
from manopt import Euclidean, Product, Sphere, Status, hessian_spectrum, minimize, solvers

SMOOTH = ["lbfgs", "cg", "gradient-descent", "trust-regions"]
with_gradients = pytest.mark.parametrize("method", SMOOTH)
D, START = torch.tensor([1.0, 2, 4, 7], dtype=F64), torch.full((4,), 0.5, dtype=F64)
BOTTOM = torch.eye(4, dtype=F64)[0]


def rayleigh(x):
    return (D.to(x) * x * x).sum(-1)


def work(result):
    return result.evaluations.cost + result.evaluations.hessp


@with_gradients
def test_evaluations_are_the_calls_that_were_made(method):
    calls = []

    def counted(name, function):
        return lambda *a: (calls.append(name), function(*(x.numpy() for x in a)))[1]

    d = D.numpy()
    result = minimize(
        counted("cost", lambda x: d @ x**2),
        Sphere(4),
        START,
        method=method,
        grad=counted("grad", lambda x: 2 * d * x),
        hessp=counted("hessp", lambda x, v: 2 * d * v),
    )
    assert result.evaluations == tuple(map(calls.count, ("cost", "grad", "hessp")))
    assert min(result.evaluations) > 0


@with_gradients
@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_a_preconditioner_of_any_scale_saves_work(method, factor):
    n = 150
    a = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n)).toarray()
    inverse, a = torch.tensor(np.linalg.inv(a)), torch.tensor(a)
    plain, helped = (
        minimize(
            lambda x: x @ a @ x,
            Sphere(n),
            torch.full((n,), n**-0.5, dtype=F64),
            method=method,
            preconditioner=p,
            max_iterations=300,
        )
        for p in (None, lambda x, v: factor * inverse @ v)
    )
    assert helped.success
    assert helped.cost.item() == pytest.approx(2 - 2 * np.cos(np.pi / (n + 1)), rel=1e-11)
    assert work(helped) < work(plain) / 2


@with_gradients
def test_gtol_ends_at_the_first_gradient_that_small(method):
    for gtol in (1e-2, 1e-13):
        result = minimize(rayleigh, Sphere(4), START, method=method, gtol=gtol)
        assert result.success
        assert result.grad_norm <= gtol < result.history.grad_norm[:-1].min()
    q = manopt.Orthogonal(4).random_point(dtype=F64)
    unreachable = minimize(lambda x: rayleigh(q @ x), Sphere(4), START, method=method, gtol=1e-30)
    assert unreachable.status == Status.ROUNDING_FLOOR


@with_gradients
def test_a_cost_that_returns_its_gradient(method):
    calls = []

    def both(x):
        calls.append(x)
        return D.numpy() @ x.numpy() ** 2, 2 * D.numpy() * x.numpy()

    result = minimize(both, Sphere(4), START, method=method, grad=True)
    close(result.x, BOTTOM, 1e-9)
    assert result.evaluations.cost == len(calls)


@with_gradients
@pytest.mark.slow
def test_finite_differences_stay_on_the_manifold_and_heed_units_and_origins(method):
    def cost(x):
        direction, b = (a.numpy() for a in x)
        assert abs(direction @ direction - 1) < 1e-14
        return D.numpy() @ direction**2 + np.cosh([b[0] - 1e6, 1e6 * b[1] - 2]).sum()

    manifold = Product((Sphere(4), Euclidean(2)))
    start = (START, torch.tensor([1e6 + 1, 1e-6], dtype=F64))
    result = minimize(cost, manifold, start, method=method, grad="finite-differences")
    assert result.success
    close(result.x[0].abs(), BOTTOM, 1e-7)
    close(torch.stack([result.x[1][0] - 1e6, 1e6 * result.x[1][1] - 2]), 0 * D[:2], 1e-6)


@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
def test_a_sparse_gradient_in_the_matrix(method):
    manifold = manopt.FixedRank(30, 20, 2)
    truth = torch.randn(30, 2, dtype=F64) @ torch.randn(2, 20, dtype=F64)
    seen = torch.rand(30, 20) < 0.6
    i, j = seen.nonzero().T

    def both(x):
        errors = (manifold.entries(x, i, j) - truth[i, j]).numpy()
        return errors @ errors, scipy.sparse.coo_array((2 * errors, (i, j)), (30, 20))

    result = minimize(both, manifold, manifold.from_dense(truth * seen), method=method, grad=True)
    assert result.success
    close(manifold.to_dense(result.x), truth, 1e-8)


def test_weights_act_like_rescaling_by_hand():
    def cost(x):
        return rayleigh(x[0]) + (1e-3 * x[1] - x[0][:2]).square().sum()

    factors, start = (Sphere(4), Euclidean(2)), (START, torch.zeros(2, dtype=F64))
    weighted = minimize(cost, Product(factors, weights=(1, 1e-6)), start)
    by_hand = minimize(lambda x: cost((x[0], 1e3 * x[1])), Product(factors), start)
    assert abs(weighted.iterations - by_hand.iterations) <= 0.3 * by_hand.iterations
    assert work(weighted) < work(minimize(cost, Product(factors), start))
    close(weighted.history.grad_norm[0], by_hand.history.grad_norm[0])
    close(1e-3 * weighted.x[1], by_hand.x[1], 1e-8)


@pytest.mark.parametrize(("n", "p", "k"), [(7, 2, None), (7, 2, 2), (7, 2, 5), (70, 3, 2)])
def test_the_spectrum_of_pca_is_the_gaps_between_eigenvalues(n, p, k, dtype):
    values = torch.rand(2, n, dtype=F64).sort().values
    values[:, p + 1] = values[:, p]  # So that the least eigenvalue repeats.
    q = manopt.Orthogonal(n).random_point(2, dtype=F64)
    a = (q * values[:, None] @ q.mT).to(dtype)
    found = hessian_spectrum(
        lambda x: (x * (a @ x)).sum((-2, -1)), manopt.Grassmann(n, p), q[..., :p].to(dtype), k
    )
    gaps = (2 * (values[:, p:, None] - values[:, None, :p])).flatten(1).sort().values
    expected = gaps if k is None else torch.cat([gaps[:, :k], gaps[:, -k:]], -1)
    close(found, expected.to(dtype), 1e-10 if dtype == F64 else 1e-5)


def test_the_spectrum_is_in_the_manifolds_metric():
    x = manopt.SPD(3).random_point(dtype=F64)
    distance = hessian_spectrum(lambda y: (y * x.inverse()).sum() - y.logdet(), manopt.SPD(3), x)
    close(distance, torch.ones(6, dtype=F64), 1e-10)
    manifold = Product((Sphere(4), Euclidean()), weights=(2, 8))
    saddle = (torch.eye(4, dtype=F64)[1], torch.tensor(0.0, dtype=F64))
    for grad in (None, lambda x: (2 * D.numpy() * x[0].numpy(), 2 * x[1].numpy())):
        found = hessian_spectrum(lambda x: rayleigh(x[0]) + x[1] ** 2, manifold, saddle, grad=grad)
        close(found, torch.tensor([-1, 0.25, 2, 5], dtype=F64), 1e-8)


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for an accelerator."""

    NAMES = frozenset(
        {"__bool__", "__int__", "__float__", "item", "tolist", "numpy", "cpu", "nonzero", "equal"}
    )
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        index = args[1] if function.__name__ in ("__getitem__", "__setitem__") else None
        masked = getattr(index, "dtype", None) == torch.bool
        self.count += function.__name__ in self.NAMES or masked
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("method", [*SMOOTH, "nelder-mead", "particle-swarm"])
@pytest.mark.parametrize("batch", [(), (5,)])
def test_the_host_reads_at_most_twice_an_evaluation(method, batch, blind):
    manifold = manopt.Stiefel(20, 2) if method in SMOOTH else Sphere(4)
    d = torch.rand(*batch, *manifold.shape, dtype=F64)
    start = manifold.random_point(*batch, dtype=F64)
    with HostReads() as reads:
        result = minimize(
            lambda x: (d * x * x).flatten(len(batch)).sum(-1),
            manifold,
            start,
            method=method,
            max_iterations=None if method in SMOOTH else 60,
        )
    assert result.iterations.max() <= reads.count <= 2 * work(result)


def test_the_built_in_solvers_use_public_names_alone():
    root = Path(solvers.__file__).parent
    paths = [*root.glob("smooth/*.py"), *root.glob("direct/*.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2]
    assert imports
    assert {name.name for node in imports for name in node.names} <= set(solvers.__all__)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    private = {ast.unparse(a) for a in attributes if a.attr[0] == "_" and a.attr != "_replace"}
    assert {name for name in private if not name.startswith("self.")} == set()


@dataclass(frozen=True)
class FixedRate(manopt.Solver):
    rate: float

    def step(self, problem, state, active):
        x = problem.retract(state.here.x, -self.rate * state.here.grad)
        return solvers.State(problem.sample(x))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_solver_sees_the_users_units(scale, dtype):
    start, solver = START.to(dtype), FixedRate(0.05 / scale)
    result = minimize(
        lambda x: scale * rayleigh(x), Sphere(4), start, method=solver, max_iterations=1
    )
    same_by_hand = start - 0.1 * (D.to(dtype) - 3.5) * start
    close(result.x, same_by_hand / same_by_hand.norm())
    assert pickle.loads(pickle.dumps(solver)) == solver


@pytest.mark.parametrize("rate", [0, 0.05, 1e3, float("nan")])
def test_a_poor_solver_gets_no_false_success(rate):
    result = minimize(rayleigh, Sphere(4), START, method=FixedRate(rate), max_iterations=300)
    assert result.success == (result.cost < 1 + 1e-14)
    assert result.success or rate > 1


def test_a_line_search_can_be_replaced():
    steps = []

    def search(problem, here, d, slope, t, active):
        steps.append(t)
        return solvers.LineSearch(curvature=0.1)(problem, here, d, slope, t, active)

    result = minimize(rayleigh, Sphere(4), START, method=solvers.LBFGS(line_search=search))
    close(result.x, BOTTOM, 1e-9)
    assert len(steps) >= result.iterations - 1


def test_a_status_knows_whether_it_is_a_success():
    assert [status for status in Status if status.success] == [0, 1]


def test_a_result_stored_by_the_first_release_opens():
    result = pickle.loads((Path(__file__).parent / "fixtures/result_v1.pickle").read_bytes())
    assert (result.status, result.success, result.evaluations) == (Status.CONVERGED, True, None)
    same(result.history[-1].cost, result.cost)
    close(result.x, BOTTOM, 1e-8)


def test_diagnostics_work_under_inference_mode():
    with torch.inference_mode():
        assert manopt.check_hessian(rayleigh, Sphere(4), START.clone())
        assert manopt.check_gradient(rayleigh, Sphere(4))
        assert manopt.check_manifold(Product((Sphere(3), Euclidean(2)), weights=(2, 5)))
        close(hessian_spectrum(rayleigh, Sphere(4), BOTTOM.clone()), 2 * (D[1:] - 1))


@pytest.mark.parametrize("method", [*SMOOTH, "nelder-mead", "particle-swarm"])
def test_a_point_with_no_entries(method):
    result = minimize(lambda x: x.sum() + 1, Euclidean(0), method=method)
    assert (result.success, result.cost, result.iterations) == (True, 1, 0)


class Careless(manopt.Solver):
    def step(self, problem, state, active):
        return state.here


@pytest.mark.parametrize(
    ("cost", "options", "error", "message"),
    [
        (lambda x: np.sum(x.numpy()), {}, ValueError, "converts x to NumPy"),
        (lambda x: np.sum(np.asarray(x)), {}, ValueError, "finite-differences"),
        (lambda x: (x.sum(), x), {}, TypeError, "give grad=True"),
        (rayleigh, {"grad": True}, TypeError, r"must return \(cost, gradient\)"),
        (rayleigh, {"grad": "2-point"}, TypeError, "grad must be callable, True or"),
        (rayleigh, {"gtol": -1}, ValueError, "gtol must be"),
        (rayleigh, {"gtol": 1, "method": "nelder-mead"}, ValueError, "takes no gtol="),
        (rayleigh, {"preconditioner": 1}, TypeError, "preconditioner must be callable"),
        (rayleigh, {"preconditioner": lambda x, v: -v}, ValueError, "positive definite"),
        (rayleigh, {"preconditioner": lambda x, v: 0 * v}, ValueError, "positive definite"),
        (rayleigh, {"method": FixedRate}, TypeError, "an instance of a Solver"),
        (rayleigh, {"method": FixedRate(1), "memory": 3}, TypeError, "no option 'memory'"),
        (rayleigh, {"method": manopt.Solver()}, NotImplementedError, "must define step"),
        (rayleigh, {"method": Careless()}, TypeError, "must return a State"),
    ],
)
def test_a_wrong_call_names_its_cause(cost, options, error, message):
    with pytest.raises(error, match=message):
        minimize(cost, Sphere(4), START, **options)


@pytest.mark.parametrize("entry", [0, 1e-12, 1e-6])
def test_a_spectrum_by_differences_at_a_small_entry(entry, dtype):
    x = torch.tensor([entry, 0.5], dtype=dtype)
    found = hessian_spectrum(
        lambda x: (x.exp() - x - 1).sum(), Euclidean(2), x, grad="finite-differences"
    )
    close(found, x.exp(), 1e-4 if dtype == F64 else 0.05)
