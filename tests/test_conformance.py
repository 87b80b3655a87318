"""What every manifold must do. A new manifold joins by one line in `support.py`."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from support import (
    F64,
    MANIFOLDS,
    REAL,
    WITH_EXP,
    WITH_LOG,
    WITH_TRANSPORT,
    close,
    doubled,
    each,
    entries,
    is_open,
    leaves,
    minus,
    noise,
    over,
    parts,
    rounding,
    same,
    scaled,
    size,
    wavy_cost,
)
from torch.utils._pytree import tree_flatten, tree_unflatten

import manopt
from manopt.manifolds._inputs import per_point
from manopt.manifolds.product import unflatten


def point_and_tangent(manifold, *batch, dtype=F64, device=None):
    x = manifold.random_point(*batch, dtype=dtype, device=device)
    return x, manifold.random_tangent(x)


def reach(manifold):
    """A distance within which geodesics from a random point are the only shortest ones."""
    leaves_ = parts(manifold)
    bounded = ("Simplex", "DoublyStochastic", "PSDFixedRank", "Elliptope", "Spectrahedron")
    near = any(
        type(m).__name__ in (*bounded, "FixedRank", "Tucker", "KendallShape")
        or getattr(m, "metric", "") == "bures-wasserstein"
        for m in leaves_
    )
    return 0.1 if near else 1.5


def short(manifold, v):
    return scaled(min(1, reach(manifold)), v)


def slope(error):
    """The order in t of `error(t)`; infinite if that is only rounding."""
    coarse, fine = error(1e-2), error(1e-3)
    return math.inf if coarse < 1e-13 else math.log10(coarse / fine)


def operations(manifold):
    """Each operation, as a function of two points and two tangent vectors at the first."""
    m = manifold
    table = {
        "project": lambda x, y, u, v: m.project(minus(x, scaled(0.03, y))),
        "to_tangent": lambda x, y, u, v: m.to_tangent(x, y),
        "retract": lambda x, y, u, v: m.retract(x, v),
        "transport": lambda x, y, u, v: m.transport(x, y, v),
        "inner": lambda x, y, u, v: m.inner(x, u, v),
        "norm": lambda x, y, u, v: m.norm(x, v),
        "gradient": lambda x, y, u, v: m.riemannian_gradient(x, y),
        "hessian": lambda x, y, u, v: m.riemannian_hessian(x, y, u, v),
    }
    if m in WITH_EXP:
        table["exp"] = lambda x, y, u, v: m.exp(x, v)
    if m in WITH_LOG:
        table["log"] = lambda x, y, u, v: m.log(x, y)
        table["dist"] = lambda x, y, u, v: m.dist(x, y)
    if m in WITH_TRANSPORT:
        table["parallel"] = lambda x, y, u, v: m.parallel_transport(x, y, v)
    return table


def arguments(manifold, *batch, **options):
    x, v = point_and_tangent(manifold, *batch, **options)
    u = manifold.random_tangent(x)
    return (
        x,
        manifold.retract(x, short(manifold, manifold.random_tangent(x))),
        u,
        short(manifold, v),
    )


@over(MANIFOLDS)
def test_is_a_value(manifold):
    rebuilt = manopt.Manifold.from_config(json.loads(json.dumps(manifold.to_config())))
    assert len({manifold, rebuilt, pickle.loads(pickle.dumps(manifold))}) == 1
    assert MANIFOLDS.count(manifold) == 1
    with pytest.raises(AttributeError):
        setattr(manifold, next(iter(vars(manifold))), 7)


@over(MANIFOLDS)
def test_projections_are_idempotent(manifold, dtype, device):
    x, v = point_and_tangent(manifold, 5, dtype=dtype, device=device)
    assert manifold.contains(x).tolist() == manifold.is_tangent(x, v).tolist() == [True] * 5
    close(manifold.project(x), x, rounding(dtype))
    close(manifold.to_tangent(x, v), v, rounding(dtype))
    close(manifold.norm(x, v), torch.ones(5, dtype=dtype, device=device), rounding(dtype))


@over(MANIFOLDS)
def test_passes_the_check_that_users_run(manifold, device):
    report = manopt.check_manifold(manifold, device=device)
    assert report.passed, report
    assert ("exp keeps its speed" in report.residuals) == (manifold in WITH_EXP)
    assert ("log inverts exp" in report.residuals) == (manifold in WITH_LOG)


@over(MANIFOLDS)
def test_membership_tests_can_say_no(manifold, dtype):
    x, v = point_and_tangent(manifold, 4, dtype=dtype)
    assert not manifold.contains(scaled(math.nan, x)).any()
    if manifold.dim < sum(entries(a[0]).numel() for a in leaves(x)):
        assert not manifold.is_tangent(x, minus(v, scaled(0.01, noise(x)))).any()
        if type(manifold).__name__ != "PSDFixedRank":  # Any factor of full rank is a point.
            # Twice, since noise may happen to run along the manifold.
            first, second = (manifold.contains(minus(x, scaled(0.01, noise(x)))) for _ in range(2))
            assert not (first & second).any()


@over(WITH_EXP)
def test_retraction_follows_the_geodesic_to_its_order(manifold):
    x, v = point_and_tangent(manifold)
    ambient = all(leaf._ambient_metric for leaf in parts(manifold))
    order = 2 if ambient and getattr(manifold, "retraction", "polar") == "polar" else 1

    def gap(t):
        return size(minus(manifold.retract(x, scaled(t, v)), manifold.exp(x, scaled(t, v))))

    assert slope(gap) > order + 0.9


@over(MANIFOLDS)
@pytest.mark.parametrize("length", [0, 1e-4, 0.5, 5, 1e3, 1e8])
def test_steps_of_any_length_stay_on_the_manifold(manifold, length, dtype, device):
    x, v = point_and_tangent(manifold, 8, dtype=dtype, device=device)
    for move in [manifold.retract, *[manifold.exp] * (manifold in WITH_EXP)]:
        try:
            y = move(x, scaled(length, v))
        except ValueError as error:
            refusal = str(error)
        else:
            assert manifold.contains(y).all()
            assert manifold.is_tangent(y, manifold.transport(x, y, v)).all()
            continue
        assert is_open(manifold)
        assert length > reach(manifold)
        assert "out of range" in refusal


@over(MANIFOLDS)
def test_retraction_repairs_rounding(manifold):
    x, v = point_and_tangent(manifold, dtype=torch.float32)
    x, v = doubled((x, v))
    assert manifold.contains(manifold.retract(x, scaled(1e-3, v)))


@over(MANIFOLDS)
def test_gradient_and_hessian_match_finite_differences(manifold):
    x, v = point_and_tangent(manifold)
    cost = wavy_cost(manifold, x)
    egrad = manopt.gradient(cost)
    move = manifold.exp if manifold in WITH_EXP else manifold.retract
    ahead, behind = move(x, scaled(1e-4, v)), move(x, scaled(-1e-4, v))

    grad = manifold.riemannian_gradient(x, egrad(x))
    assert manifold.is_tangent(x, grad)
    close(manifold.inner(x, grad, v), (cost(ahead) - cost(behind)) / 2e-4, 1e-6)

    def hessian(v):
        return manifold.riemannian_hessian(x, *torch.func.jvp(torch.func.grad(cost), (x,), (v,)), v)

    u = manifold.random_tangent(x)
    assert manifold.is_tangent(x, hessian(v))
    close(manifold.inner(x, hessian(v), u), manifold.inner(x, v, hessian(u)))
    close(manifold.inner(x, hessian(v), v), (cost(ahead) - 2 * cost(x) + cost(behind)) / 1e-8, 1e-5)


@over(WITH_EXP)
def test_exp_is_a_geodesic(manifold):
    """Its speed is constant, and bending it changes its energy only to second order."""
    x, v = point_and_tangent(manifold)
    span, bend = reach(manifold), noise(x)
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(12))

    def times(t, w):
        return each(
            lambda leaf, a: per_point(leaf, t) * a, unflatten(manifold, iter(parts(manifold))), w
        )

    def curve(s, amount):
        y = manifold.exp(x, times(span * (s + 1) / 2, v))
        return manifold.retract(y, times(amount * span * (1 - s * s), manifold.to_tangent(y, bend)))

    def speeds(amount):
        behind, here, ahead = (curve(nodes + h, amount) for h in (-1e-4, 0, 1e-4))
        velocity = scaled(1e4 / span, minus(ahead, behind))
        return manifold.norm(here, manifold.to_tangent(here, velocity))

    close(speeds(0), torch.ones_like(nodes), 1e-7)
    assert abs(weights @ (speeds(1e-4) ** 2 - speeds(-1e-4) ** 2)) / 2e-4 < 1e-5


@over(WITH_LOG)
@pytest.mark.parametrize("share", [1e-3, 0.2, 1])
def test_log_inverts_exp(manifold, share, dtype, device):
    length = share * reach(manifold)
    x, v = point_and_tangent(manifold, 6, dtype=dtype, device=device)
    y = manifold.exp(x, scaled(length, v))
    close(manifold.log(x, y), scaled(length, v), rounding(dtype))
    for distance in (manifold.dist(x, y), manifold.dist(y, x)):
        close(distance, torch.full_like(distance, length), rounding(dtype))


@over([m for m in WITH_LOG if not isinstance(m, manopt.Orthogonal)])
def test_exp_inverts_log_between_any_points(manifold):
    x, y = (manifold.random_point(200, dtype=F64) for _ in range(2))
    if isinstance(manifold, manopt.Stiefel):  # Further apart, its search may give up.
        y = manifold.exp(x, scaled(2.2, manifold.random_tangent(x)))
    v = manifold.log(x, y)
    assert manifold.is_tangent(x, v).all()
    assert manifold.dist(manifold.exp(x, v), y).max() < 1e-11
    close(manifold.norm(x, v), manifold.dist(x, y), 1e-11)


@over(WITH_LOG)
def test_geodesic_divides_the_distance(manifold, dtype):
    x, v = point_and_tangent(manifold, dtype=dtype)
    y, t = manifold.exp(x, short(manifold, v)), torch.tensor([0, 0.25, 1], dtype=dtype)
    whole = min(1, reach(manifold))
    path = manifold.geodesic(x, y, t)
    close(manifold.dist(x, path), whole * t, rounding(dtype))
    close(manifold.dist(path, y), whole * (1 - t), rounding(dtype))
    close(manifold.geodesic(x, y, 0.25), each(lambda a: a[1], path), rounding(dtype))


@over(WITH_LOG)
def test_a_point_is_at_exactly_zero_from_itself(manifold, dtype):
    x = manifold.random_point(50, dtype=dtype)
    assert not manifold.dist(x, x).any()
    assert size(manifold.log(x, x)) == 0


@over(WITH_TRANSPORT)
def test_parallel_transport_is_the_limit_of_a_pole_ladder(manifold):
    x, v = point_and_tangent(manifold)
    u, v = manifold.random_tangent(x), short(manifold, v)
    y, rung = manifold.exp(x, v), manifold.exp(x, scaled(1e-5, u))
    for i in range(10):  # An even number of reflections in points along the geodesic.
        pole = manifold.exp(x, scaled((i + 0.5) / 10, v))
        rung = manifold.exp(pole, scaled(-1, manifold.log(pole, rung)))
    exact = manifold.parallel_transport(x, y, u)
    close(exact, scaled(1e5, manifold.log(y, rung)), 1e-3)
    assert manifold.norm(y, exact).item() == pytest.approx(1, abs=1e-12)
    close(manifold.parallel_transport(x, y, v), scaled(-1, manifold.log(y, x)))


@over(MANIFOLDS)
def test_batch_equals_loop(manifold, device):
    batch = arguments(manifold, 2, 2, device=device)
    for operation in operations(manifold).values():
        together = operation(*batch)
        for index in [(0, 0), (0, 1), (1, 1)]:
            picked, expected = each(lambda a, index=index: a[index], (batch, together))
            close(operation(*picked), expected)


@over(MANIFOLDS)
def test_batches_broadcast(manifold):
    x, y, u, _ = arguments(manifold)
    stretched = each(lambda a: a.expand(3, *a.shape), (x, y, u))
    v = short(manifold, manifold.random_tangent(stretched[0]))
    one = each(lambda a: a[0], v)
    for operation in operations(manifold).values():
        for few, full in [
            ((x, *stretched[1:], v), (*stretched, v)),
            ((stretched[0], y, u, one), (*stretched, each(lambda a: a.expand(3, *a.shape), one))),
        ]:
            close(operation(*few), operation(*full))


@over(MANIFOLDS)
def test_empty_batch(manifold):
    batch = arguments(manifold, 0)
    for operation in operations(manifold).values():
        assert {len(a) for a in leaves(operation(*batch))} == {0}


@over(MANIFOLDS)
@pytest.mark.slow
def test_gradcheck(manifold):
    flat, structure = tree_flatten(arguments(manifold))
    flat = [a.clone().requires_grad_() for a in flat]
    for name, operation in operations(manifold).items():

        def function(*flat, operation=operation, name=name):
            x, y, u, v = tree_unflatten(flat, structure)
            if name in ("log", "dist", "parallel"):  # These mean nothing off the manifold.
                x, y = manifold.project(x), manifold.project(y)
            return tuple(leaves(operation(x, y, u, v)))

        assert torch.autograd.gradcheck(
            function, flat, fast_mode=True, check_forward_ad=name != "hessian", atol=1e-7, rtol=1e-5
        ), name


@over(WITH_EXP)
def test_derivatives_at_a_zero_step(manifold):
    x, v = point_and_tangent(manifold)
    for move in (manifold.exp, manifold.retract):
        zero = torch.zeros((), dtype=F64)
        path = lambda t, move=move: each(entries, move(x, scaled(t, v)))  # noqa: E731
        close(torch.func.jacrev(path)(zero), each(entries, v))


@over(WITH_LOG)
@pytest.mark.parametrize("length", [0, 1e-7, 1.0])
def test_gradient_of_squared_distance(manifold, length):
    length = min(length, reach(manifold))
    x, v = point_and_tangent(manifold)
    y = manifold.exp(x, scaled(length, v)) if length else x
    egrad = manopt.gradient(lambda z: manifold.dist(z, y) ** 2)(x)
    close(manifold.riemannian_gradient(x, egrad), scaled(-2 * length, v))


@over(WITH_LOG)
def test_derivatives_at_degenerate_points_survive_vmap_and_forward_mode(manifold):
    x, v = point_and_tangent(manifold, 2)
    close(torch.func.jvp(manifold.project, (x,), (v,))[1], v)
    close(torch.func.jvp(lambda y: manifold.log(x, y), (x,), (v,))[1], v)
    pull = manopt.gradient(lambda y: manifold.inner(x, torch.func.vmap(manifold.log)(x, y), v))
    close(manifold.riemannian_gradient(x, pull(x)), v)


@over(MANIFOLDS)
def test_vmap_equals_the_batch_in_value_and_gradient(manifold):
    x, *rest = arguments(manifold, 2)

    def value_and_gradient(operation):
        cost = lambda z: sum(entries(a).sin().sum() for a in leaves(operation(z, *rest)))  # noqa: E731
        return cost(x), manopt.gradient(lambda z: cost(z) + entries(leaves(z)[0]).sum())(x)

    for operation in operations(manifold).values():
        close(value_and_gradient(torch.func.vmap(operation)), value_and_gradient(operation), 1e-10)


@over(MANIFOLDS)
def test_autocast_changes_nothing(manifold, device):
    batch = arguments(manifold, 3, dtype=torch.float32, device=device)
    for operation in operations(manifold).values():
        with torch.autocast(device.type, torch.bfloat16):
            inside = operation(*batch)
        same(inside, operation(*batch))


@over(REAL)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(manifold, half):
    x, v = point_and_tangent(manifold, 3, dtype=half)
    wide = manifold.retract(*each(torch.Tensor.float, (x, v)))
    same(manifold.retract(x, v), each(lambda a: a.to(half), wide))
    assert manifold.contains(x).all()


@over(MANIFOLDS)
def test_a_generator_fixes_the_draws(manifold, device):
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        x = manifold.random_point(2, generator=generator, device=device)
        return x, manifold.random_tangent(x, generator)

    same(draw(1), draw(1))
    assert size(minus(draw(1), draw(2))) > 0.01
