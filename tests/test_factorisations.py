"""What a CPU can show of the ways around the limits of CUDA and MPS, and of their benchmarks."""

import contextlib
import math
import os
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import F64, close, doubled, rounding, same
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import _get_current_dispatch_mode

import manopt
from benchmarks import host_reads, peers, single_steps, timing
from benchmarks.__main__ import default_rows, jobs, print_parts
from benchmarks.dispatches import Operations
from manopt.manifolds import _inputs
from manopt.manifolds._linalg import factorisations
from manopt.manifolds._linalg.polar import q_factor

ROOT = Path(__file__).parent.parent
DTYPES = [torch.float32, F64, torch.complex64, torch.complex128]
ROUTINES = ["eigh", "svd", "svdvals", "qr", "matrix_exp"]


def spy(name):
    return mock.patch.object(torch.linalg, name, wraps=getattr(torch.linalg, name))


def test_no_other_file_calls_the_limited_routines():
    limited = r"eig\w*|svd\w*|qr|geqrf|matrix_exp|matrix_rank|pinv\w*|lstsq"
    direct = re.compile(
        rf"torch(\.linalg)?\.({limited})\b|\.(svd|qr|matrix_exp)\(|from torch\.linalg"
    )
    paths = [*(ROOT / "manifolds").rglob("*.py"), *(ROOT / "manopt").rglob("*.py")]

    def text(path):  # NumPy's routines run on the host.
        return path.read_text("utf-8").replace("np.linalg.", "")

    callers = {path.name for path in paths if direct.search(text(path))}
    # A sphere's subspace is an option, which is kept on the CPU.
    assert callers - {"_section.py"} == {"factorisations.py"}


@pytest.mark.parametrize("name", ROUTINES)
def test_an_accelerator_gets_a_large_batch_in_pieces(name, either_path):
    a = torch.randn(3, 3000, 2, 2, dtype=F64)
    expected = getattr(torch.linalg, name)(a)
    with spy(name) as routine:
        result = getattr(factorisations, name)(a)
    counts = [call.args[0].shape[:-2].numel() for call in routine.call_args_list]
    assert counts == ([8192, 808] if either_path == "blind" else [9000])
    close(result, expected)


def test_pieces_of_large_matrices_are_shorter_and_have_derivatives(blind, monkeypatch):
    monkeypatch.setattr(factorisations, "_MOST_ENTRIES", 20)
    a = torch.randn(5, 3, 3, dtype=F64, requires_grad=True)
    with spy("svdvals") as routine:
        (grad,) = torch.autograd.grad(factorisations.svdvals(a).square().sum(), a)
    assert [len(call.args[0]) for call in routine.call_args_list] == [2, 2, 1]
    close(grad, 2 * a)


def test_a_distance_between_more_matrices_than_cusolver_takes(blind):
    values = torch.rand(40_000, 2, dtype=F64) + 0.5
    with spy("eigh") as eigh, spy("svd") as svd:
        distances = manopt.SPD(2).dist(torch.eye(2, dtype=F64), values.diag_embed())
    assert [max(len(call.args[0]) for call in f.call_args_list) for f in (eigh, svd)] == [8192] * 2
    close(distances, values.log().norm(dim=-1))


def batched_q(a):
    with spy("qr") as looping:
        q = q_factor(a)
    assert not looping.called
    return q


def lapack_q(a):
    q, r = np.linalg.qr(doubled(a).numpy())
    signs = np.where(r.diagonal(0, -2, -1).real < 0, -1, 1)
    return torch.from_numpy(q * signs[..., None, :])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (4, 4), (3, 5), (3000, 6)], ids=str)
def test_the_q_of_a_batch_is_lapacks(shape, dtype, blind):
    a = torch.randn(2, 4, *shape, dtype=dtype)
    a[0, 0], a[0, 1, :, 0], a[0, 2] = 0, 0, -torch.eye(*shape)
    close(doubled(batched_q(a)), lapack_q(a), rounding(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_q_of_hard_matrices_is_orthonormal_and_spans_them(dtype, blind):
    info = torch.finfo(dtype)
    u, _, vh = torch.linalg.svd(torch.randn(9, 5, dtype=dtype), full_matrices=False)
    plain, graded = u @ vh, u * info.eps ** torch.linspace(0, 1.5, 5) @ vh
    scales = torch.tensor([info.max / 100, 1, info.tiny / info.eps, 1e-10, 1], dtype=u.real.dtype)
    a = torch.stack(
        [graded, u[:, :2] @ vh[:2], u[:, [0, 0, 1, 1, 0]], torch.ones_like(u), plain, plain]
    )
    q = batched_q(torch.cat([a, (plain * scales)[None]]))
    close(q.mH @ q, torch.eye(5, dtype=dtype).expand(7, 5, 5), 10 * info.eps)
    r = q[:-1].mH @ a
    close(q[:-1] @ r.triu(), a, 20 * info.eps)
    assert (r.diagonal(0, -2, -1).real > -10 * info.eps).all()
    close(q[-1], plain, 20 * info.eps)


def test_a_matrix_that_is_not_finite_spoils_no_other_q(blind):
    a = torch.randn(4, 3, 2, dtype=F64)
    a[0, 1, 0], a[1, 2, 1] = math.nan, math.inf
    q = batched_q(a)
    assert q.isnan().any((-2, -1)).tolist() == [True, True, False, False]
    close(q[2:], lapack_q(a[2:]))


@pytest.mark.parametrize("dtype", [F64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(4, 2), (3, 3), (2, 3)], ids=str)
def test_the_q_of_a_batch_has_derivatives(shape, dtype, blind):
    a = torch.randn(4, *shape, dtype=dtype)
    a[0] = torch.eye(*shape)
    a.requires_grad_()
    assert gradcheck(batched_q, a, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(batched_q, a, check_fwd_over_rev=True, fast_mode=True)
    stack = torch.randn(2, *a.shape, dtype=dtype)
    close(torch.vmap(batched_q)(stack), lapack_q(stack))


def test_fewer_matrices_than_columns_are_left_to_torch(blind):
    a = torch.randn(2, 6, 3, dtype=F64)
    with spy("qr") as looping:
        close(q_factor(a), lapack_q(a))
    assert looping.call_count == 1


@pytest.mark.parametrize(
    "manifold", [manopt.Stiefel(5, 2, retraction="qr"), manopt.FixedRank(4, 3, 2)], ids=repr
)
def test_retractions_of_a_batch_need_no_loop_over_it(manifold, request):
    x = manifold.random_point(6, dtype=F64)
    v = manifold.random_tangent(x) / 4
    expected = manifold.retract(x, v)
    request.getfixturevalue("blind")
    with spy("qr") as looping:
        close(manifold.retract(x, v), expected)
    assert not looping.called


def test_the_stiefel_logarithm_of_a_batch_needs_no_loop_over_it(blind):
    manifold = manopt.Stiefel(5, 2)
    x = manifold.random_point(40, dtype=F64)
    v = manifold.random_tangent(x)
    with spy("qr") as looping:
        close(manifold.log(x, manifold.exp(x, v)), v, 1e-10)
    assert not looping.called


def test_a_draw_on_a_geoopt_manifold_touches_no_gpu_that_it_does_not_use():
    manifold = manopt.from_geoopt(pytest.importorskip("geoopt").Sphere(), 3)
    before = torch.get_rng_state()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda, "device_count", return_value=8))
        names = ("get_rng_state", "set_rng_state", "manual_seed_all")
        touches = [stack.enter_context(mock.patch.object(torch.cuda, name)) for name in names]
        a, b, c = (
            manifold.random_point(generator=torch.Generator().manual_seed(seed))
            for seed in (1, 1, 2)
        )
    assert not any(touch.called for touch in touches)
    same(torch.get_rng_state(), before)
    assert a.equal(b)
    assert not a.equal(c)


@pytest.fixture
def like_mps(monkeypatch):
    """Count the CPU among the devices without float64, and note the tensors that are sent to it."""
    monkeypatch.setattr(_inputs, "WITHOUT_DOUBLE", ("cpu",))
    sent = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda a: sent.append(a) or a)
    return sent


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ROUTINES)
def test_mps_factorises_on_the_cpu_in_double_precision(name, dtype, like_mps):
    a = torch.randn(2, 3, 3, dtype=dtype)
    results = [getattr(factorisations, name)(a)]
    results += [getattr(torch.linalg, name)(b) for b in (a, doubled(a))]
    assert len(like_mps) == 1
    for ours, single, double in zip(
        *(r if isinstance(r, tuple) else [r] for r in results), strict=True
    ):
        same(ours, double.to(single.dtype))


def test_mps_finds_a_rank_on_the_cpu_in_double_precision(like_mps):
    assert factorisations.matrix_rank(torch.tensor([1, 1e-10, 0]).diag()) == 2
    assert len(like_mps) == 1


def test_mps_measures_distances_on_the_cpu(like_mps):
    x, y = torch.tensor([[0.0, 0], [0.5, 0]])
    close(manopt.PoincareBall(2).dist(x, y), torch.tensor(3.0).log(), 1e-6)
    same(like_mps, [x, y])


def test_mps_steps_without_double_precision(like_mps, blind):
    manifold = manopt.Stiefel(5, 2)
    x = manifold.random_point()
    with Operations() as seen:
        y, _ = manopt.Momentum(manifold).step(30.0, x, x.sin())
    assert "linalg_cholesky_ex" not in seen.names
    u, _, vh = torch.linalg.svd(x - 30 * manifold.to_tangent(x, x.sin()), full_matrices=False)
    close(y, u @ vh, 1e-5)


def test_mps_finds_a_mean_on_the_cpu(like_mps):
    points, weights = torch.tensor([[1.0], [16.0]]), torch.tensor([3.0, 1.0])
    close(manopt.Positive(1).frechet_mean(points, weights), torch.tensor([2.0]), 1e-6)
    assert [a.shape for a in like_mps] == [points.shape, weights.shape]


@pytest.mark.parametrize(
    "call", [manopt.minimize, manopt.hessian_spectrum, manopt.check_gradient, manopt.check_hessian]
)
def test_solvers_refuse_mps_and_say_why(call, like_mps):
    with pytest.raises(TypeError, match=r"float64, which the device 'cpu' lacks; keep the point"):
        call(torch.sum, manopt.Sphere(2), torch.tensor([1.0, 0.0]))


def test_the_count_of_host_reads():
    a = torch.eye(2)
    with host_reads.Reads() as reads:
        (a @ a).where(a > 0, 1), torch.linalg.cholesky_ex(a)
        assert reads.count == 0
        a.sum().item(), bool(a.any()), a.tolist(), a[a > 0], torch.linalg.eigh(a), a.inverse()
    assert reads.count == 6


def test_an_iteration_reads_once_for_each_trial_step():
    cost, manifold, start = host_reads.problems()["Grassmann 6 × 2"]
    trials = []

    def counted(x):
        trials.append(_get_current_dispatch_mode().count)
        return cost(x)

    totals, _ = host_reads.count("lbfgs", (counted, manifold, start))
    first, last = totals[0], totals[5]
    assert last - first == sum(first <= reads < last for reads in trials)


def test_the_benchmarks_go_on_without_a_peer_and_after_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(peers, "geoopt", None)
    monkeypatch.setattr(peers, "pogo", None)
    monkeypatch.setitem(sys.modules, "pymanopt", None)
    monkeypatch.delitem(sys.modules, "benchmarks.solves", raising=False)
    small = single_steps.Workload("small", manopt.Stiefel(4, 2), 1)
    monkeypatch.setitem(single_steps.WORKLOADS, "S2", small)
    _, parts = jobs("speed", ["T1", "S2"], torch.device("cpu"), 1)
    assert print_parts(parts, 0)
    assert not print_parts({"X": lambda: timing.require(False, "too far"), **parts}, 0)
    printed = capsys.readouterr().out
    assert printed.count("| S2 small | eager |  |  | ") == 2
    assert "T1 needs pymanopt, which is not installed." in printed
    assert "X failed: wrong result: too far" in printed


def test_the_benchmarks_stop_at_their_time_limit(monkeypatch, capsys):
    ended = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: ended.set())
    print_parts({"A": lambda: ["row"], "B": lambda: [ended.wait(5)], "C": list}, 0.2)
    assert capsys.readouterr().out.startswith("row\n\nStopped after 0.2 s, without B, C.\n")
    assert not {"T1", "T2", "T3"} & {*default_rows(torch.device("cuda"))}
