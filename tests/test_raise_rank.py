"""Going on from a solution at a higher rank."""

import pytest
import torch
from support import F64, close, rounding, same

import manopt
from manopt import Elliptope, FixedRank, PSDFixedRank, Spectrahedron, minimize

LOW_RANK = [
    FixedRank(7, 6, 2),
    PSDFixedRank(6, 2),
    PSDFixedRank(6, 2, field="complex"),
    Spectrahedron(6, 2),
    Elliptope(6, 2),
]
each_manifold = pytest.mark.parametrize("manifold", LOW_RANK, ids=repr)


def distance_to(target, manifold):
    return lambda x: (manifold.to_dense(x) - target).abs().square().flatten(x.ndim - 2).sum(-1)


@each_manifold
def test_each_start_of_a_batch_is_near_and_has_the_higher_rank(manifold, dtype, device):
    x = manifold.random_point(2, 3, dtype=dtype, device=device)
    larger, y = manifold.raise_rank(x, 2)
    assert larger.to_config() == {**manifold.to_config(), "rank": 4}
    assert (y.dtype, y.device, y.shape) == (x.dtype, x.device, (2, 3, *larger.shape))
    assert larger.contains(y).all()
    before, after = manifold.to_dense(x), larger.to_dense(y)
    assert (torch.linalg.matrix_rank(after) == 4).all()
    assert (torch.linalg.matrix_norm(after - before) < torch.linalg.matrix_norm(before) / 20).all()


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize(("least", "added"), [(0.5, 0.005), (1e-12, 2**-26)])
def test_the_singular_values_stay_and_gain_a_small_one(scale, least, added):
    values = scale * torch.tensor([1, least], dtype=F64)
    u, v = manopt.Stiefel(6, 2).random_point(2, dtype=F64)
    expected = torch.tensor(sorted([1, least, added, 0, 0, 0], reverse=True), dtype=F64)
    for manifold, x in [
        (FixedRank(6, 6, 2), FixedRank(6, 6, 2).from_factors(u * values, v)),
        (PSDFixedRank(6, 2), u * values.sqrt()),
    ]:
        larger, y = manifold.raise_rank(x)
        close(torch.linalg.svdvals(larger.to_dense(y)) / scale, expected, 1e-14)


@pytest.mark.slow
@each_manifold
@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
def test_a_solve_goes_on_from_the_best_points_of_lower_rank(manifold, method, dtype):
    larger = manifold.raise_rank(manifold.random_point())[0]
    targets = larger.to_dense(larger.random_point(3, dtype=dtype))
    start = manifold.random_point(3, dtype=dtype)
    best = minimize(distance_to(targets, manifold), manifold, start, gtol=1e-3)
    result = minimize(distance_to(targets, larger), *manifold.raise_rank(best.x), method=method)
    assert best.cost.min() > 1e-4
    assert result.success.all()
    close(larger.to_dense(result.x), targets, 10 * rounding(dtype))


@pytest.mark.parametrize("manifold", [FixedRank(5, 5, 1), PSDFixedRank(5, 1)], ids=repr)
def test_plain_descent_leaves_the_saddle(manifold):
    """A stepper has no test of second order that would get it out."""
    target = torch.tensor([2, 1, 0, 0, 0], dtype=F64).diag()
    x = target[:, :1].sqrt() if isinstance(manifold, PSDFixedRank) else manifold.from_dense(target)
    larger, y = manifold.raise_rank(x)
    gradient = manopt.gradient(distance_to(target, larger))
    y, _ = manopt.GradientDescent(larger).many_steps(0.1, 70, gradient, y)
    close(larger.to_dense(y), target, 1e-3)


@each_manifold
def test_a_generator_fixes_the_directions(manifold):
    x, state = manifold.random_point().requires_grad_(), torch.get_rng_state()
    first, again, other = (
        manifold.raise_rank(x, generator=torch.Generator().manual_seed(seed))[1]
        for seed in (1, 1, 2)
    )
    same(first, again)
    same(torch.get_rng_state(), state)
    assert not torch.allclose(first, other)
    assert not first.requires_grad


@pytest.mark.parametrize("manifold", [m for m in LOW_RANK if not m._complex], ids=repr)
def test_half_precision_arrays_and_empty_batches(manifold):
    x = manifold.random_point()
    for given in (x.bfloat16(), x.half(), x.numpy(), x.expand(0, -1, -1)):
        larger, y = manifold.raise_rank(given)
        assert larger.contains(y).all()
        assert y.dtype == torch.as_tensor(given).dtype


@each_manifold
def test_bad_arguments_are_refused(manifold):
    x = manifold.random_point()
    for arguments, error, cause in [
        ((x, 0), ValueError, "by must be at least 1"),
        ((x, 1.0), TypeError, "by must be an integer"),
        ((x, 5), ValueError, "must be at most"),
        ((x[1:],), ValueError, "x must have shape"),
        ((0 * x,), ValueError, "x must be a point of"),
        ((x / 0,), ValueError, "x must be a point of"),
    ]:
        with pytest.raises(error, match=cause):
            manifold.raise_rank(*arguments)
