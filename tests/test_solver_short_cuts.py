"""The short cuts of `minimize`, against the plain iteration on both sides of each switch."""

import pytest
import torch
from support import F64, close, over, wavy_cost

import manopt
from manopt import Euclidean, Grassmann, Product, SpecialOrthogonal, Sphere, Stiefel, minimize
from manopt.solvers import _space


@over(
    [
        Grassmann(12, 3),
        Stiefel(6, 2, field="complex"),
        Sphere(4096),
        Sphere(4097),
        Euclidean(5),
        Product((Sphere(4), Euclidean(3))),
    ]
)
def test_one_problem_on_arrays_takes_the_plain_iterations(manifold):
    start = manifold.random_point(dtype=F64)
    cost = wavy_cost(manifold, start)
    quick = minimize(cost, manifold, start, max_iterations=6)
    plain = minimize(cost, manifold, start, max_iterations=6, callback=lambda *_: None)
    close((quick.x, quick.history.cost), (plain.x, plain.history.cost), 1e-8)
    assert quick.iterations == plain.iterations


def test_an_interrupt_between_quick_iterations_keeps_the_last_one():
    calls, weights = [], torch.arange(30.0, dtype=F64)

    def cost(x):
        calls.append(x)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return (weights * x * x).sum()

    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(cost, Sphere(30), Sphere(30).random_point(dtype=F64))
    result = caught.value.result
    assert len(result.history) == result.iterations + 1 > 5
    close(cost(result.x), result.cost)


@pytest.mark.parametrize("count", [511, 512])
@pytest.mark.parametrize("manifold", [SpecialOrthogonal(3), manopt.SPD(2)], ids=repr)
def test_a_large_batch_takes_the_plain_iterations(manifold, count, monkeypatch):
    start, target = manifold.random_point(2, count, dtype=F64)

    def solve():
        return minimize(
            lambda x: (x - target).square().sum((-2, -1)), manifold, start, max_iterations=4
        )

    quick = solve()
    monkeypatch.setattr(_space, "_MANY", 10**9)
    close(quick.x, solve().x, 1e-8)
