"""The logarithm between tall frames, which a search finds: anywhere, shortest, differentiable."""

import math

import numpy as np
import pytest
import torch
from derivatives import ALL_MODES, backward_twice, disagreements, forward_of_reverse, reverse_twice
from scipy import linalg, optimize
from support import BAND, F64, MASS, close

from manopt import Stiefel
from manopt.manifolds.frames import _search

slow = pytest.mark.slow
metrics = pytest.mark.parametrize("metric", ["euclidean", "canonical"])
fields = pytest.mark.parametrize("field", ["real", "complex"])


def assert_joins(M, x, y, atol=1e-11):
    v = M.log(x, y)
    assert M.is_tangent(x, v).all()
    close(M.exp(x, v), y, atol)
    close(M.dist(y, x), M.norm(x, v), atol)  # The search from the other end is another one.
    return v


def test_a_hundred_random_pairs():
    M = Stiefel(4, 2)
    x, y = M.random_point(2, 100)
    close(M.exp(x, M.log(x, y)), y, 1e-5)


@slow
@metrics
@fields
@pytest.mark.parametrize(
    ("n", "p", "count"), [(2, 1, 100), (3, 2, 50), (4, 2, 100), (5, 3, 15), (9, 3, 10)]
)
def test_random_pairs_are_joined(n, p, count, field, metric):
    M = Stiefel(n, p, field=field, metric=metric)
    for seed in range(3 if (n, p, field) == (4, 2, "real") else 1):
        torch.manual_seed(seed)
        assert_joins(M, *M.random_point(2, count, dtype=F64))


@slow
def test_the_furthest_of_larger_frames_are_joined():
    M = Stiefel(11, 5)
    x, y = M.random_point(2, 30, dtype=F64)
    nearly_reversed = torch.linalg.eigvals(x.mT @ y).real.amin(-1).argsort()[:2]
    assert_joins(M, x[nearly_reversed], y[nearly_reversed])


def shortest_path(x, y, weight, points=15, starts=3):
    """The length of the chain of frames of least energy that SciPy finds, from random chains."""
    x, y, rng = x.numpy(), y.numpy(), np.random.default_rng(0)

    def squares(inner):
        chain = torch.cat([torch.tensor(x)[None], inner, torch.tensor(y)[None]])
        chain = chain @ torch.linalg.cholesky(chain.mT @ chain).mT.inverse()
        steps = chain.diff(dim=0)
        turns = (chain[1:] + chain[:-1]).mT @ steps / 2
        return steps.square().sum((1, 2)) + (weight - 1) * turns.square().sum((1, 2))

    def energy(flat):
        inner = torch.tensor(flat).view(points, *x.shape).requires_grad_()
        value = squares(inner).sum() * (points + 1)
        return value.item(), torch.autograd.grad(value, inner)[0].flatten().numpy()

    found = []
    for _ in range(starts):
        bulge, times = rng.normal(size=x.shape), np.linspace(0, 1, points + 2)[1:-1]
        chain = [linalg.polar((1 - t) * x + t * y + 2 * t * (1 - t) * bulge)[0] for t in times]
        fit = optimize.minimize(energy, np.ravel(chain), jac=True, method="L-BFGS-B", tol=1e-7)
        found.append(math.sqrt(fit.fun))
    return min(found)


@slow
@metrics
def test_no_path_is_shorter_between_the_furthest_pairs(metric):
    M = Stiefel(4, 2, metric=metric)
    x, y = M.random_point(2, 100, dtype=F64)
    lengths, which = M.dist(x, y).topk(3)
    for length, i in zip(lengths, which, strict=True):
        expected = shortest_path(x[i], y[i], 1 if metric == "euclidean" else 0.5)
        assert length.item() == pytest.approx(expected, rel=4e-3)


@slow
def test_a_pair_has_one_logarithm_in_any_batch_and_any_basis():
    M = Stiefel(5, 2)
    x, y = M.random_point(2, 60, dtype=F64)
    v = M.log(x, y)
    for i in M.norm(x, v).topk(4).indices:
        close(M.log(x[i], y[i]), v[i], 1e-10)
    left, right = Stiefel(5, 5).random_point(dtype=F64), Stiefel(2, 2).random_point(dtype=F64)
    close(M.log(left @ x @ right, left @ y @ right), left @ v @ right, 1e-9)
    close(torch.vmap(M.log)(x, y), v)


def test_a_pair_that_is_not_finite_spoils_no_other():
    M = Stiefel(4, 2)
    x, y = M.random_point(2, 3, dtype=F64)
    y[0, 0, 0] = math.nan
    lengths = M.dist(x.requires_grad_(), y)
    (grad,) = torch.autograd.grad(lengths.square().sum() / 2, x)
    assert lengths[0].isnan()
    assert grad[0].isnan().any()
    close(M.to_tangent(x, grad)[1:], -M.log(x[1:], y[1:]))
    assert M.log(x[:0], y[:0]).shape == (0, 4, 2)


def test_a_logarithm_that_is_not_found_is_an_error(monkeypatch):
    monkeypatch.setattr(_search, "_MOST_STEPS", 1)
    M = Stiefel(4, 2)
    with pytest.raises(ValueError, match="did not converge .* for 2 of the pairs"):
        M.log(*M.random_point(2, 2, dtype=F64))


@slow
@pytest.mark.parametrize(
    "M",
    [
        Stiefel(4, 2),
        Stiefel(3, 2, field="complex"),
        Stiefel(6, 2, metric="canonical", field="complex"),
        Stiefel(12, 5, metric="canonical"),
        Stiefel(5, 2, B=MASS),
        Stiefel(5, 2, B=BAND.to_sparse(), metric="canonical"),
    ],
    ids=repr,
)
def test_two_derivatives_far_apart_and_at_one_point(M):
    x = M.random_point(3, dtype=F64)
    y = M.exp(x, torch.tensor([0, 1, 2.6], dtype=F64).view(3, 1, 1) * M.random_tangent(x))
    y[0] = x[0]
    dx, dy, mix = 0.3 * M.random_tangent(x), 0.3 * M.random_tangent(y), torch.randn_like(x)

    def f(t):
        here, there = (M.retract(a, t[..., None, None] * da) for a, da in ((x, dx), (y, dy)))
        entries = (M.log(here[0], there[0]) * mix).sum((1, 2)).real
        return torch.stack([entries, M.dist(here[1], there[1]) ** 2])

    assert not disagreements(f, (2, 3), [backward_twice])
    if M.n == 4:
        reverse_first = [forward_of_reverse, reverse_twice]
        assert not disagreements(f, (2, 3), reverse_first)
        # The other modes raise at a distance of zero, so for them that pair stands still.
        moving = torch.tensor([[1, 1, 1], [0, 1, 1]])
        others = [mode for mode in ALL_MODES if mode not in (backward_twice, *reverse_first)]
        assert not disagreements(lambda t: f(t * moving), (2, 3), others)


@slow
@metrics
def test_the_gradient_of_dist_is_the_geodesics_direction_even_at_the_cut_locus(metric):
    M = Stiefel(5, 2, metric=metric)
    x, y = M.random_point(2, 40, dtype=F64)
    x[0] = torch.eye(5, 2)
    y[:2], y[2], y[3] = -x[:2], x[2] * torch.tensor([1, -1]), x[3].flip(-1)
    v = M.log(x, y)
    (grad,) = torch.autograd.grad(M.dist(x.requires_grad_(), y).square().sum() / 2, x)
    close(M.riemannian_gradient(x, grad), -v, 1e-6)


@slow
def test_a_third_derivative_is_an_error_and_not_a_wrong_number():
    M = Stiefel(3, 2)
    x, y = M.random_point(2, dtype=F64)
    value = M.log(x.requires_grad_(), y)
    for _ in range(2):
        (value,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        torch.autograd.grad(value.sum(), x)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        torch.func.jacfwd(torch.func.jacfwd(torch.func.jacfwd(M.log)))(x.detach(), y)


@slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # From torch, at any break of a graph.
def test_derivatives_hold_off_the_manifold_and_under_the_compiler(compiler):
    M = Stiefel(5, 2)
    x, y = (M.random_point(dtype=F64).requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(M.log, (x, y), fast_mode=True)
    assert torch.autograd.gradgradcheck(M.log, (x, y), fast_mode=True)
    (grad,) = torch.autograd.grad(torch.compile(M.dist, backend="eager")(x, y) ** 2 / 2, x)
    close(M.to_tangent(x, grad), -M.log(x, y))
