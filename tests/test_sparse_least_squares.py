"""`least_squares` of `Residuals`: pose graphs and bundle adjustment."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F64, close, same

import manopt
from manopt import Euclidean, Product, Residuals, SpecialEuclidean, Status, least_squares
from manopt.solvers.newton import _lanczos
from manopt.solvers.squares import _cholesky, _pattern, _sparse

slow = pytest.mark.slow
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def spy(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


@pytest.fixture(params=["SuperLU", "Cholmod", "blocks"])
def algebra(request, monkeypatch):
    """Solves by one method, and asserts that it ran and no other did."""
    if request.param == "Cholmod":
        pytest.importorskip("cvxopt")
    elif request.param == "SuperLU":
        monkeypatch.setattr(_cholesky, "has_cholmod", lambda: False)
    else:
        request.getfixturevalue("blind")
    with (
        spy(_cholesky._SuperLU, "factorise") as lu,
        spy(_cholesky._Cholmod, "factorise") as cholmod,
        spy(_sparse.Sparse, "block_inverse") as blocks,
    ):
        yield
    spies = {"SuperLU": lu, "Cholmod": cholmod, "blocks": blocks}
    assert [name for name, a in spies.items() if a.called] == [request.param]


def moved(group, x, twists):
    return x @ group.group_exp(group.hat(twists))


class Graph(NamedTuple):
    group: SpecialEuclidean
    start: torch.Tensor
    i: torch.Tensor
    j: torch.Tensor
    motions: torch.Tensor

    def twists(self, a, b):
        return self.group.vee(self.group.group_log(self.group.inverse(a @ self.motions) @ b))

    def solve(self, **options):
        terms = Residuals(self.twists, self.i, self.j)
        return least_squares(terms, self.group, self.start, **options)

    def to(self, device):
        return Graph(self.group, *(a.to(device) for a in self[1:]))


def pose_graph(count, n=2, noise=0.02, reach=5):
    """A random walk, with a loop closure at every other pose."""
    group, k = SpecialEuclidean(n), torch.arange(count)

    def random(size, rows):
        return size * torch.randn(rows, group.dim, dtype=F64)

    truth = torch.stack(
        [*itertools.accumulate(group.group_exp(group.hat(random(0.5, count))), torch.matmul)]
    )
    i, j = torch.cat([k[:-1], k[:-reach:2]]), torch.cat([k[1:], k[reach::2]])
    motions = moved(group, group.inverse(truth[i]) @ truth[j], random(noise, len(i)))
    return Graph(group, moved(group, truth, random(0.05, count)), i, j, motions)


def jacobian(graph, x):
    """By the twists of all poses but the first."""

    def residuals(e):
        y = torch.cat([x[:1], moved(graph.group, x[1:], e)])
        return graph.twists(y[graph.i], y[graph.j]).flatten()

    zero = x.new_zeros(len(x) - 1, graph.group.dim)
    return torch.autograd.functional.jacobian(residuals, zero, vectorize=True).flatten(1)


def assert_optimal(graph, result):
    """A dense Gauss–Newton step from the result is negligible."""
    assert result.success
    graph, x = graph.to("cpu"), result.x.cpu()
    residuals = graph.twists(x[graph.i], x[graph.j])
    close(result.residuals.cpu(), residuals)
    step = torch.linalg.lstsq(jacobian(graph, x), residuals.view(-1, 1), driver="gels").solution
    assert step.abs().max() < 1e-7


@pytest.mark.parametrize(
    ("n", "fixed"),
    [(2, 0), *(pytest.param(*a, marks=slow) for a in [(2, None), (3, 0), (3, None)])],
)
def test_a_pose_graph_is_solved_by_each_algebra(algebra, n, fixed):
    graph = pose_graph(36, n)
    result = graph.solve(fixed=fixed)
    assert_optimal(graph, result)
    assert result.x[0].equal(graph.start[0]) == (fixed == 0)


def test_a_pose_graph_with_a_free_gauge(device):
    graph = pose_graph(8, 3).to(device)
    result = graph.solve()
    assert_optimal(graph, result)
    with pytest.raises(ValueError, match="unbounded"):
        result.covariance(3)


@pytest.mark.parametrize("fixed", [None, 0])
def test_one_newton_step_ends_a_pose_graph(fixed):
    """A free gauge must cost no more products than a fixed one."""
    graph = pose_graph(100, 3, noise=0.005)
    with spy(_lanczos.Lanczos, "run") as solves:
        result = graph.solve(fixed=fixed)
    assert_optimal(graph, result)
    assert solves.call_count == 1
    assert result.evaluations.hessp <= 10


@slow
def test_a_pose_graph_in_single_precision(algebra):
    graph = pose_graph(36)
    result = graph._replace(start=graph.start.float(), motions=graph.motions.float()).solve(fixed=0)
    assert result.success
    close(result.x, graph.solve(fixed=0).x.float(), 1e-3)


def test_the_pattern_is_analysed_once():
    pytest.importorskip("cvxopt")
    with (
        mock.patch.object(_pattern, "Structure", wraps=_pattern.Structure) as structure,
        spy(_cholesky._Cholmod, "__init__") as symbolic,
        spy(_cholesky._Cholmod, "factorise") as numeric,
    ):
        pose_graph(36, noise=0.2).solve(fixed=0)
    assert structure.call_count == symbolic.call_count == 1 < numeric.call_count


@slow
@settings(max_examples=25)
@given(st.integers(0, 2**31), st.sampled_from([2, 3]), st.floats(-4, 4), st.floats(0, 1e3))
def test_frame_unit_and_numbering_do_not_matter(seed, n, exponent, offset):
    torch.manual_seed(seed)
    graph, order = pose_graph(12, n), torch.randperm(12)
    frame, places = graph.group.random_point(dtype=F64), order.argsort()
    frame[:n, n] *= offset
    units = torch.ones(n + 1, n + 1, dtype=F64)
    units[:n, n] = 10**exponent
    result = least_squares(
        Residuals(
            lambda a, b: graph.twists(a / units, b / units), places[graph.i], places[graph.j]
        ),
        *(graph.group, (frame @ graph.start * units)[order]),
        fixed=places[0],
    )
    assert result.success
    close(frame.inverse() @ (result.x[places] / units), graph.solve(fixed=0).x, 1e-6)


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=slow)])
def test_any_linear_graph_has_the_dense_answer(examples, either_path):
    """Edges repeat and join a variable to itself, and variables are fixed or in no term."""
    variables = st.integers(0, 7)

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(variables, variables), min_size=1), st.sets(variables, max_size=3))
    def check(edges, fixed):
        torch.manual_seed(0)
        (i, j), start = torch.tensor(edges).T, torch.randn(8, 2, dtype=F64)
        a, b = torch.randn(2, len(i), 5, 2, dtype=F64)
        y = torch.randn(len(i), 5, dtype=F64)

        def term(p, q):
            return (a * p.unsqueeze(1) + b * q.unsqueeze(1)).sum(-1) - y

        result = least_squares(Residuals(term, i, j), Euclidean(2), start, fixed=sorted(fixed))
        free = torch.tensor([k not in fixed and (k in i or k in j) for k in range(8)])
        dense = torch.func.jacrev(lambda x: term(x[i], x[j]).flatten())(start)[:, free].flatten(1)
        step = dense.pinverse() @ term(start[i], start[j]).flatten()
        assert result.success
        same(result.x[~free], start[~free])
        close(result.x[free], start[free] - step.view(-1, 2), 1e-8)

    check()


def test_a_loss_is_of_whole_rows_and_a_terms_own_comes_first():
    """Far from their points, Huber's rows each pull with a force of 3, and the prior with 4x."""
    points = torch.tensor([[30.0, 40.0], [60.0, 80.0]], dtype=F64)
    terms = [
        Residuals(lambda x: x - points, [0, 0]),
        Residuals(lambda x: 2 * x, [0], loss=manopt.losses.Huber(100)),
    ]
    result = least_squares(terms, Euclidean(2), points[:1] / 7, loss=manopt.losses.Huber(3))
    x = 2 * 3 / 4 * points[:1] / 50
    close(result.x, x, 1e-8)
    close(result.residuals, [x - points, 2 * x], 1e-8)


def test_covariances_are_blocks_of_the_dense_inverse(device):
    graph = pose_graph(36)
    result = graph.to(device).solve(fixed=0)
    dense = jacobian(graph, result.x.cpu())
    inverse = torch.block_diag(torch.zeros(3, 3), (dense.T @ dense).inverse()).to(device)
    chosen = torch.arange(108).view(36, 3)[[20, 0, 7]].flatten()
    close(result.covariance([20, 0], 7, scaled=False), inverse[chosen][:, chosen], 1e-7)
    marginals = inverse.view(36, 3, 36, 3).diagonal(0, 0, 2).permute(2, 0, 1)
    variance = 2 * result.cost / (len(dense) - 105)
    close(result.covariance(joint=False), variance * marginals, 1e-10)


def test_a_variable_in_no_term_has_no_bound():
    result = least_squares(Residuals(lambda x: 2 * x - 1, [0, 2]), Euclidean(1), torch.ones(3, 1))
    close(result.covariance([0, 2], scaled=False), torch.eye(2) / 4, 1e-6)
    with pytest.raises(ValueError, match="unbounded"):
        result.covariance(1, scaled=False)


@slow
def test_measurements_weights_and_fixed_poses_can_be_learned(either_path):
    graph = pose_graph(8)

    def solved(errors, weights, shifts):
        own = graph._replace(motions=moved(graph.group, graph.motions, errors))
        terms = Residuals(lambda a, b: weights * own.twists(a, b), graph.i, graph.j, loss="cauchy")
        start = moved(graph.group, graph.start, shifts)
        return least_squares(terms, graph.group, start, fixed=0, differentiable=True).x

    inputs = [torch.full((n, 3), 0.1, dtype=F64) for n in (len(graph.i), len(graph.i), 8)]
    inputs[1] += torch.rand_like(inputs[1])
    assert torch.autograd.gradcheck(
        solved, [a.requires_grad_() for a in inputs], atol=1e-7, rtol=1e-5, fast_mode=True
    )


SCENE = Product({"camera": SpecialEuclidean(3), "point": Euclidean(3), "focal": manopt.Positive(1)})


def projected(camera, point, focal):
    seen = ((point - camera[:, :3, 3]).unsqueeze(1) @ camera[:, :3, :3]).squeeze(1)
    return focal * seen[:, :2] / seen[:, 2:]


def bundle(cameras=4, points=20):
    """A start, and for each view its camera, its point and its pixel."""
    twists = torch.randn(cameras, 6, dtype=F64) * torch.tensor([0.2] * 3 + [1.0] * 3)
    x = {
        "camera": moved(SpecialEuclidean(3), torch.eye(4, dtype=F64), twists),
        "point": torch.randn(points, 3, dtype=F64) + torch.tensor([0, 0, 6]),
        "focal": torch.tensor([500.0], dtype=F64),
    }
    i, j = torch.cartesian_prod(torch.arange(cameras), torch.arange(points)).T
    pixels = projected(x["camera"][i], x["point"][j], x["focal"]) + 0.3 * torch.randn(len(i), 2)
    start = x | {"point": x["point"] + 0.1 * torch.randn(points, 3), "focal": 1.05 * x["focal"]}
    return start, i, j, pixels


def adjusted(start, i, j, pixels, **options):
    views = Residuals(lambda *a: projected(*a) - pixels, ("camera", i), ("point", j), "focal")
    return least_squares(views, SCENE, start, **options)


def flat_residuals(x, i, j, pixels):
    """Of 73 numbers that move the last two cameras, the points and the focal length."""

    def residuals(e):
        twists, shifts, focal = e.split([12, 60, 1])
        cameras = torch.cat(
            [x["camera"][:2], moved(SpecialEuclidean(3), x["camera"][2:], twists.view(2, 6))]
        )
        points = x["point"] + shifts.view(-1, 3)
        return (projected(cameras[i], points[j], x["focal"] + focal) - pixels).flatten()

    return residuals


def test_a_bundle_is_adjusted_by_the_schur_complement():
    start, *views = bundle()
    with spy(_cholesky.Factoriser, "_by_schur_complement") as schur:
        result = adjusted(start, *views, fixed=("camera", [0, 1]))
    assert {call.args[2][:2] for call in schur.call_args_list} == {(20, 3)}
    assert result.success
    residuals, zero = flat_residuals(result.x, *views), torch.zeros(73, dtype=F64)
    dense = torch.autograd.functional.jacobian(residuals, zero, vectorize=True)
    root = dense.pinverse()
    close(root @ residuals(zero), zero, 1e-6)
    chosen = [72, 15, 16, 17, *range(6, 12)]
    ours = result.covariance("focal", ("point", 1), ("camera", 3), scaled=False)
    close(ours, root[chosen] @ root[chosen].T, 1e-10, 1e-6)


@slow
@pytest.mark.parametrize("linear_solver", ["direct", "iterative"])
def test_a_bundle_is_scipys(device, linear_solver):
    start, *views = bundle()
    residuals = flat_residuals(start, *views)
    theirs = scipy.optimize.least_squares(
        lambda e: residuals(torch.from_numpy(e)).numpy(), [0.0] * 73, x_scale="jac", **TIGHT
    )
    start, views = {k: a.to(device) for k, a in start.items()}, [a.to(device) for a in views]
    result = adjusted(start, *views, fixed={"camera": [0, 1]}, linear_solver=linear_solver)
    assert result.success
    assert result.cost.item() == pytest.approx(theirs.cost, rel=1e-9)


@slow
def test_a_bundle_with_a_free_gauge_has_the_cost_of_a_fixed_one(either_path):
    problem = bundle()
    free, fixed = adjusted(*problem), adjusted(*problem, fixed=("camera", 0))
    assert free.success
    close(free.cost, fixed.cost, 0, 1e-9)


def test_landmarks_that_share_a_term_are_not_eliminated():
    k, start = torch.arange(6), (torch.zeros(1, dtype=F64), torch.zeros(6, 1, dtype=F64))
    terms = [
        Residuals(lambda a, b: b - a - 1, (1, k[:-1]), (1, k[1:])),
        Residuals(lambda mean, a: a - mean, (0, None), (1, k)),
        Residuals(lambda mean: mean - 2, (0, None)),
    ]
    with spy(_cholesky.Factoriser, "_by_schur_complement") as schur:
        result = least_squares(terms, Product((Euclidean(1), Euclidean(1))), start)
    assert not schur.called
    differences = torch.eye(6, dtype=F64).diff(dim=0)
    spread = torch.linalg.solve(differences.T @ differences + torch.eye(6), differences.sum(0))
    close(result.x[1][:, 0], 2 + spread, 1e-9)


@slow
def test_a_landmark_whose_rays_do_not_meet_diverges():
    start, i, j, pixels = bundle()
    cameras, focal = start["camera"], start["focal"] / 1.05
    behind = torch.tensor([0, 0, -200.0], dtype=F64)
    pixels[j == 0] = projected(cameras, behind, focal)
    start["focal"] = focal
    result = adjusted(start, i, j, pixels, fixed=["camera", "focal"])
    rest = adjusted(start, i[j > 0], j[j > 0], pixels[j > 0], fixed=["camera", "focal"])
    assert result.status is Status.DIVERGING
    assert result.x["point"][0, 2] > 1e4
    assert rest.success
    close(result.x["point"][1:], rest.x["point"][1:], 1e-6)


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        (
            Residuals(torch.sub, [0, 1], [1, 4]),
            IndexError,
            "index 1 of Residuals holds the index 4",
        ),
        (Residuals(torch.sin, [0, -1]), IndexError, "the index -1"),
        (Residuals(torch.sin, [0.0, 1.0]), TypeError, "vector of integers"),
        (Residuals(torch.sin, [True] * 4), TypeError, "vector of integers"),
        (Residuals(torch.sub, [0, 1], [1, 2, 3]), ValueError, "one length"),
        (Residuals(torch.sin, "pose"), ValueError, "has no factors"),
        (Residuals(torch.flatten, [0, 1, 2]), ValueError, r"the shape \(3, k\)"),
        (Residuals(torch.t, [0, 1, 2]), ValueError, r"the shape \(3, k\)"),
        (Residuals(lambda a: a - a.mean(0), [0, 1, 2]), ValueError, "mixes the rows"),
        (Residuals(lambda a: a.roll(1, 0), [0, 1]), ValueError, "mixes the rows"),
        ([Residuals(torch.sin, [0]), Residuals(torch.sin, [9])], IndexError, r"residual\[1\]"),
        ([Residuals(torch.sin, [0]), Residuals(torch.sum, [1])], ValueError, r"residual\[1\]"),
    ],
)
def test_wrong_terms_are_explained(terms, error, message):
    with pytest.raises(error, match=message):
        least_squares(terms, Euclidean(2), torch.randn(4, 2, dtype=F64))


def test_residuals_need_a_function_and_an_index():
    with pytest.raises(TypeError, match="must be callable"):
        Residuals([0], torch.sin)
    with pytest.raises(TypeError, match="needs an index"):
        Residuals(torch.sin)


LARGE = """
import sys, torch
sys.path.insert(0, sys.argv[1])
from test_sparse_least_squares import _cholesky, pose_graph

_cholesky.has_cholmod = lambda: sys.argv[3] == "cvxopt"
torch.manual_seed(0)
graph = pose_graph(100_000, int(sys.argv[2]), noise=0.001)
result = graph.solve(fixed=0)
freedom = graph.group.dim * (len(graph.i) - 99_999)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(result.success), float(2 * result.cost / freedom / 0.001**2), peak.split()[1])
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize(("n", "library"), [(2, "scipy"), (3, "cvxopt")])
def test_a_hundred_thousand_poses_fit_in_four_gigabytes(n, library):
    """The sum of squares at the optimum has a χ² distribution."""
    pytest.importorskip(library)
    command = [sys.executable, "-c", LARGE, Path(__file__).parent, str(n), library]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    success, variance, kibibytes = map(float, done.stdout.split())
    assert success
    assert variance == pytest.approx(1, abs=0.01)
    assert 1024 * kibibytes < 4e9


def test_a_g2o_file_of_edges_alone_starts_from_its_odometry(tmp_path):
    source = Path(__file__).parents[1] / "examples" / "g2o_files.py"
    edges = ["3 8 9 9 0", f"3 5 1 0 {torch.pi / 2}", "8 5 -2 0 0", "20 21 4 0 0"]
    lines = ["PARAMS_SE2OFFSET 0 0 0 0", *(f"EDGE_SE2 {edge} 1 0 0 1 0 1" for edge in edges)]
    (tmp_path / "edges.g2o").write_text("\n".join(lines))
    graph = runpy.run_path(str(source))["read_g2o"](tmp_path / "edges.g2o")
    close(graph.poses[:, :2, 2], graph.poses.new_tensor([[0, 0], [1, 0], [1, 2], [0, 0], [4, 0]]))
