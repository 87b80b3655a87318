"""Tensors of a fixed multilinear rank, against dense algebra and the manifold of matrices."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import F64, close, rounding, same

import manopt
from manopt import FixedRank, Tucker, minimize

M = Tucker((5, 4, 6), (3, 2, 2))
slow = pytest.mark.slow


def product(core, factors):
    """The tensor, by NumPy."""
    a = core.numpy()
    for k, u in enumerate(factors):
        a = np.moveaxis(np.tensordot(u.numpy(), a, (1, k)), 0, k)
    return torch.from_numpy(a)


def any_factors(manifold):
    shapes = zip(manifold.sizes, manifold.ranks, strict=True)
    return torch.randn(manifold.ranks, dtype=F64), [torch.randn(s, dtype=F64) for s in shapes]


def singular_values(a):
    return [torch.linalg.svdvals(a.movedim(k, 0).flatten(1)) for k in range(a.ndim)]


def ranks_of(a):
    return tuple(int((s > 1e-13 * s[0]).sum()) for s in singular_values(a))


def change(manifold, x, v):
    """The tensor that a tangent vector stands for."""
    return torch.autograd.functional.jvp(manifold.to_dense, x, v)[1]


def distance_to(target, manifold):
    return lambda x: (manifold.to_dense(x) - target).square().sum()


@pytest.mark.parametrize(
    "manifold", [M, Tucker((3, 4), (2, 2)), Tucker((2, 3, 1, 4), (2, 3, 1, 2))], ids=repr
)
def test_every_view_of_a_point_is_the_same_tensor(manifold):
    core, factors = any_factors(manifold)
    x, a = manifold.from_factors(core, [u.numpy() for u in factors]), product(core, factors)
    assert manifold.contains(x)
    close(manifold.to_dense(x), a)
    close(product(*manifold.to_factors(x)), a)
    close(manifold.entries(x, *np.indices(a.shape, sparse=True)), a)
    close(manifold.to_dense(manifold.from_dense(a)), a)


def test_views_of_a_batch(dtype, device):
    x = M.random_point(2, 3, dtype=dtype, device=device)
    a, (core, factors) = M.to_dense(x), M.to_factors(x)
    close(M.entries(x, [0, 4], 1, [5, 2]), a[..., [0, 4], 1, [5, 2]], rounding(dtype))
    close(M.to_dense(M.from_dense(a)), a, rounding(dtype))
    close(M.from_factors(core[0, 0], factors)[0, 0], x[0, 0], rounding(dtype))
    assert M.entries(x, [], [], []).shape == (2, 3, 0)
    assert M.entries(x[:0], 0, 0, 0).shape == M.from_dense(a[:0]).shape[:-1] == (0, 3)


def test_the_geometry_is_that_of_the_surrounding_tensors():
    x, y = (M.from_factors(*any_factors(M)) for _ in range(2))
    v, g = M.random_tangent(y), torch.randn(M.sizes, dtype=F64)
    jacobian = torch.autograd.functional.jacobian(M.to_dense, x).flatten(0, -2)
    onto = jacobian @ torch.linalg.pinv(jacobian, rtol=1e-10)
    assert onto.trace() == pytest.approx(M.dim)
    close(change(M, y, v).norm(), M.norm(y, v))
    grad = M.riemannian_gradient(x, g.flatten() @ jacobian)
    close(jacobian @ grad, onto @ g.flatten())
    close(jacobian @ M.transport(y, x, v), onto @ change(M, y, v).flatten())
    close(jacobian @ M._toward(x, y), onto @ (M.to_dense(y) - M.to_dense(x)).flatten())


def test_the_retraction_is_the_higher_order_svd_to_second_order():
    x = M.random_point(dtype=F64)
    v = M.random_tangent(x)
    a, da = M.to_dense(x), change(M, x, v)
    coarse, fine = (
        (M.to_dense(M.retract(x, t * v)) - M.to_dense(M.from_dense(a + t * da))).norm()
        for t in (1e-2, 1e-3)
    )
    assert fine < coarse / 800


def test_with_two_modes_it_is_the_manifold_of_matrices():
    a, g = torch.randn(2, 5, 4, dtype=F64)
    found = []
    for manifold in (Tucker((5, 4), (2, 2)), FixedRank(5, 4, 2)):
        x = manifold.from_dense(a)

        def cost(x, manifold=manifold):
            return (g * manifold.to_dense(x)).sin().sum()

        egrad = manopt.gradient(cost)(x)
        v = manifold.riemannian_gradient(x, egrad)
        hv = manifold.riemannian_hessian(x, egrad, torch.autograd.functional.vhp(cost, x, v)[1], v)
        found.append([manifold.to_dense(x), change(manifold, x, v), change(manifold, x, hv)])
    close(*found, 1e-10)


def test_a_cost_may_use_that_the_factors_are_orthonormal():
    x = M.from_factors(*any_factors(M))
    v = M.random_tangent(x)
    found = []
    for cost in (distance_to(0, M), lambda x: M.to_factors(x)[0].square().sum()):
        ehess_v = torch.autograd.functional.vhp(cost, x, v)[1]
        found.append(M.riemannian_hessian(x, manopt.gradient(cost)(x), ehess_v, v))
    close(found, [2 * v, 2 * v])


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_steps_commute_with_rescaling_and_rotating_the_tensor(scale, dtype):
    a, g = torch.randn(2, *M.sizes, dtype=F64)
    turns = [manopt.Orthogonal(n).random_point(dtype=F64) for n in M.sizes]

    def steps(a, g):
        gradient = manopt.gradient(distance_to(g.to(dtype), M))
        x, _ = manopt.Momentum(M).many_steps(0.02, 2, gradient, M.from_dense(a).to(dtype))
        return M.to_dense(x).double()

    moved = steps(scale * product(a, turns), scale * product(g, turns))
    close(moved / scale, product(steps(a, g), turns), rounding(dtype))


def test_a_core_of_too_low_a_rank_is_named_and_mended(dtype):
    x = M.random_point(dtype=dtype)
    M.to_factors(x)[0][2] = 0
    with pytest.raises(ValueError, match=r"has the ranks \(2, 2, 2\), not \(3, 2, 2\)"):
        minimize(distance_to(0, M), M, x)
    close(M.project(x), x, 1e-3)
    ones = torch.ones(M.sizes, dtype=dtype)
    for y in (M.project(x), M.project(0 * x), M.from_dense(ones), M.from_dense(0 * ones)):
        assert M.contains(y)
        assert ranks_of(M.to_dense(y.double())) == M.ranks


@pytest.mark.parametrize(
    ("ranks", "by", "raised"),
    [
        ((1, 1, 1), 1, (2, 2, 2)),
        ((1, 1, 1), (1, 0, 1), (2, 1, 2)),
        ((2, 2, 2), np.array([2, 0, 0]), (4, 2, 2)),
        ((3, 2, 2), 2, (5, 4, 4)),
    ],
)
def test_raised_ranks_are_those_asked_for_and_the_tensor_is_near(ranks, by, raised, dtype, device):
    manifold = Tucker(M.sizes, ranks)
    x = manifold.random_point(2, dtype=dtype, device=device)
    larger, y = manifold.raise_rank(x, by)
    assert (larger, manifold.ranks) == (Tucker(M.sizes, raised), ranks)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert larger.contains(y).all()
    for a, b in zip(manifold.to_dense(x.double()), larger.to_dense(y.double()), strict=True):
        assert ranks_of(b) == raised
        assert (b - a).norm() < a.norm() / 20


def test_a_generator_fixes_the_raised_point():
    x, state = M.random_point(), torch.get_rng_state()
    first, again, other = (
        M.raise_rank(x, generator=torch.Generator().manual_seed(seed))[1] for seed in (1, 1, 2)
    )
    same((first, torch.get_rng_state()), (again, state))
    assert not torch.allclose(first, other)


@slow
def test_any_ranks_that_exist_are_drawn_reached_and_mended():
    every = itertools.product(range(1, 5), repeat=3)
    manifolds = [Tucker((4, 4, 4), r) for r in every if max(r) ** 2 <= math.prod(r)]
    for low in manifolds:
        x = low.random_point(dtype=F64)
        assert ranks_of(low.to_dense(x)) == ranks_of(low.to_dense(low.project(0 * x))) == low.ranks
        for high in manifolds:
            by = np.subtract(high.ranks, low.ranks)
            if by.min() >= 0 and by.any():
                assert ranks_of(high.to_dense(low.raise_rank(x, by)[1])) == high.ranks


@slow
@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
def test_the_best_approximation_is_that_of_orthogonal_iteration(method):
    a = product(*any_factors(M))
    a = a / a.norm() + 0.01 * torch.randn_like(a)
    frames = [torch.eye(n, dtype=F64) for n in M.sizes]
    for k in [0, 1, 2] * 100:  # De Lathauwer, De Moor and Vandewalle (2000).
        frames[k] = torch.eye(M.sizes[k], dtype=F64)
        rows = product(a, [u.T for u in frames]).movedim(k, 0).flatten(1)
        frames[k] = torch.linalg.svd(rows).U[:, : M.ranks[k]]
    result = minimize(distance_to(a, M), M, M.from_dense(a), method=method)
    assert result.success
    close(M.to_dense(result.x), product(a, [u @ u.T for u in frames]), 1e-7)


@slow
def test_a_solve_goes_on_from_the_best_tensor_of_lower_ranks(dtype):
    lower, target = Tucker(M.sizes, (2, 1, 2)), M.to_dense(M.random_point(dtype=dtype))
    best = minimize(distance_to(target, lower), lower, lower.from_dense(target))
    result = minimize(distance_to(target, M), *lower.raise_rank(best.x, (1, 1, 0)))
    assert best.cost > 0.1
    assert result.success
    close(M.to_dense(result.x), target, 10 * rounding(dtype))


@slow
def test_the_tensor_is_never_formed():
    manifold = Tucker((2000,) * 4, (2, 1, 2, 2))  # It would take 128 TB.
    indices = torch.randint(2000, (4, 99))
    manifold, x = manifold.raise_rank(manifold.random_point(dtype=F64))

    def cost(x):
        return (manifold.entries(x, *indices) - 1).square().sum()

    for method in ("lbfgs", "trust-regions"):
        assert minimize(cost, manifold, x, method=method, max_iterations=3).cost < cost(x)
    y, _ = manopt.Adam(manifold).many_steps(0.1, 2, manopt.gradient(cost), x)
    assert cost(y) < cost(x)


@slow
def test_completes_a_large_tensor_from_a_hundredth_of_its_entries():
    manifold = Tucker((200, 200, 200), (5, 5, 5))
    truth = product(*any_factors(manifold))
    places = torch.stack(torch.unravel_index(torch.randperm(200**3)[:90_000], truth.shape))
    seen, held_out = places[:, :80_000].unbind(), places[:, 80_000:].unbind()
    values = truth[seen]
    result = minimize(lambda x: (manifold.entries(x, *seen) - values).square().sum(), manifold)
    assert result.success
    close(manifold.entries(result.x, *held_out), truth[held_out], 1e-8)


X, CORE = torch.zeros(M.shape), torch.ones(M.ranks)
FRAMES = [torch.eye(n, r) for n, r in zip(M.sizes, M.ranks, strict=True)]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Tucker((4, 4), 2), TypeError, "ranks must be a sequence .* got 2"),
        (lambda: Tucker((4,), (1,)), ValueError, "at least 2 modes"),
        (lambda: Tucker((4, 4.0), (1, 1)), TypeError, "each entry of shape must be an integer"),
        (lambda: Tucker((4, 4), (0, 0)), ValueError, "each entry of ranks must be at least 1"),
        (lambda: Tucker((4, 4, 4), (2, 2)), ValueError, "each of the 3 modes"),
        (lambda: Tucker((4, 2, 4), (3, 3, 3)), ValueError, "at most the size of its mode"),
        (lambda: Tucker((4, 4, 4), (3, 2, 1)), ValueError, "product of the others"),
        (lambda: M.entries(X, [[0, 0, 0]]), TypeError, "each of the 3 modes, got 1"),
        (lambda: M.entries(X, 0, 4, 0), IndexError, r"indices\[1\] must be in \[0, 4\)"),
        (lambda: M.entries(X, 0, 0, 0.5), TypeError, r"indices\[2\] must hold integers"),
        (lambda: M.entries(X, 0, [0, 1], [0, 1, 2]), ValueError, "must broadcast"),
        (lambda: M.from_factors(CORE.mT[1:], FRAMES), ValueError, "core must have shape"),
        (lambda: M.from_factors(CORE, FRAMES[1:]), ValueError, "3 matrices, got 2"),
        (lambda: M.from_factors(CORE, FRAMES[::-1]), ValueError, r"factors\[0\] must have shape"),
        (lambda: M.from_dense(torch.ones(M.sizes) / 0), ValueError, "a must be finite"),
        (lambda: M.raise_rank(X), ValueError, "x must be a point of"),
        (lambda: M.raise_rank(M.project(X), 0), ValueError, "by must be at least 1"),
        (lambda: M.raise_rank(M.project(X), (0, 0, 0)), ValueError, "at least 1 for some mode"),
        (lambda: M.raise_rank(M.project(X), (1, 1)), ValueError, "each of the 3 modes"),
        (lambda: M.raise_rank(M.project(X), (2, 0, 0)), ValueError, "product of the others"),
    ],
)
def test_bad_arguments_are_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
