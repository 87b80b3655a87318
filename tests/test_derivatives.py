"""Two derivatives of every operation, in both modes, where the formulas are at their edges."""

import pytest
import torch
from derivatives import MODES, disagreements, times, wave
from support import F64, MANIFOLDS, each, has, noise, over, scaled

from manopt import Grassmann, Simplex, SpecialOrthogonal, Unitary

CASES = ("anywhere", "at the same point", "very near", "tied values", "along rank one")


def plus(u, v):
    return each(torch.add, u, v)


def with_singular_values(a, values):
    if a.ndim < 2:
        return a
    u, s, vh = torch.linalg.svd(a, full_matrices=False)
    return u * values(s) @ vh


def edge_cases(manifold):
    """A point and a tangent vector for each of `CASES`, in one batch."""
    x = manifold.random_point(dtype=F64)
    tied = each(lambda a: with_singular_values(a, torch.ones_like), x)
    tied = tied if manifold.contains(tied) else x

    def tangent(at, values):
        v = each(lambda a: with_singular_values(a, values), manifold.random_tangent(at))
        v = manifold.to_tangent(at, v)
        return scaled(0.4 / manifold.norm(at, v).clamp_min(1), v)

    v = tangent(x, lambda s: s)
    vectors = [v, scaled(0, v), scaled(1e-6, v), tangent(tied, torch.ones_like)]
    vectors.append(tangent(x, lambda s: s * (torch.arange(len(s)) == 0)))
    return (each(lambda *a: torch.stack(a), *some) for some in ([x, x, x, tied, x], vectors))


def operations(m):
    """Functions of points x and y, tangent vectors u and v at x, and any tensor a."""
    found = {
        "project": lambda x, y, u, v, a: m.project(a),
        "to_tangent": lambda x, y, u, v, a: m.to_tangent(x, a),
        "retract": lambda x, y, u, v, a: m.retract(x, v),
        "transport": lambda x, y, u, v, a: m.transport(x, y, u),
        "inner": lambda x, y, u, v, a: m.inner(x, u, v),
        "norm": lambda x, y, u, v, a: m.norm(x, v) ** 2,
        "riemannian_gradient": lambda x, y, u, v, a: m.riemannian_gradient(x, a),
        "riemannian_hessian": lambda x, y, u, v, a: m.riemannian_hessian(x, a, y, v),
    }
    if has(m, "exp"):
        found["exp"] = lambda x, y, u, v, a: m.exp(x, v)
    if has(m, "log"):
        found["log"] = lambda x, y, u, v, a: m.log(x, y)
        found["dist"] = lambda x, y, u, v, a: m.dist(x, y) ** 2
        found["geodesic"] = lambda x, y, u, v, a: m.geodesic(x, y, 0.3)
    if has(m, "parallel_transport"):
        found["parallel_transport"] = lambda x, y, u, v, a: m.parallel_transport(x, y, u)
    if hasattr(m, "group_log"):
        found["group_exp"] = lambda x, y, u, v, a: m.group_exp(m.hat(m.vee(v)))
        found["group_log"] = lambda x, y, u, v, a: m.group_log(m.compose(m.inverse(x), y))
    return found


def tangents(manifold, x, count):
    return [scaled(0.5, manifold.random_tangent(x)) for _ in range(count)]


def check_every_operation(manifold):
    named = operations(manifold)
    x, v = edge_cases(manifold)
    y = (manifold.exp if "exp" in named else manifold.retract)(x, v)
    y = each(lambda a, b: torch.cat([b[:1], a[1:2], b[2:]]), x, y)
    (dx, u, du, dv), (dy,) = tangents(manifold, x, 4), tangents(manifold, y, 1)
    a, da = plus(x, scaled(0.1, v)), scaled(0.1, noise(x))
    x, y, u, v, a, dx, dy, du, dv, da = each(
        lambda b: b.expand(len(named), *b.shape), (x, y, u, v, a, dx, dy, du, dv, da)
    )

    def f(t):
        here, there = manifold.retract(x, times(t, dx)), manifold.retract(y, times(t, dy))
        vectors = [manifold.to_tangent(here, plus(w, times(t, dw))) for w, dw in ((u, du), (v, dv))]
        arguments = (here, there, *vectors, plus(a, times(t, da)))
        rows = (each(lambda b, i=i: b[i], arguments) for i in range(len(named)))
        return torch.stack([wave(op(*row)) for op, row in zip(named.values(), rows, strict=True)])

    shape = len(named), len(CASES)
    # Two forward passes raise at a short length, so for them those points stand still.
    moving = torch.tensor(
        [[not (op in ("dist", "norm") and case in CASES[1:3]) for case in CASES] for op in named]
    )
    wrong = disagreements(f, shape, MODES[:2])
    wrong += disagreements(lambda t: f(t * moving), shape, MODES[2:])
    wrong = [([*named][i], CASES[j], mode, order, *rest) for mode, order, (i, j), *rest in wrong]
    assert not wrong, "\n".join(map(str, wrong))


@over(MANIFOLDS)
@pytest.mark.slow
def test_two_derivatives_of_every_operation(manifold):
    check_every_operation(manifold)


@over([Grassmann(5, 2), SpecialOrthogonal(4, retraction="qr")])
@pytest.mark.slow
def test_the_same_in_the_code_for_accelerators(manifold, blind):
    check_every_operation(manifold)


@over([Grassmann(4, 2), SpecialOrthogonal(4), Unitary(2)])
@pytest.mark.slow
def test_a_third_derivative_of_the_logarithm(manifold):
    x, v = edge_cases(manifold)
    y, u = manifold.exp(x, v), manifold.random_tangent(x)

    def slope(t):
        def f(s):
            return wave(manifold.log(manifold.retract(x, times(s, u / 2)), y))

        return torch.func.jvp(f, (t,), (torch.ones_like(t),))[1]

    assert not disagreements(slope, (len(CASES),), MODES[:2])


def test_the_projection_on_the_simplex_has_the_derivative_of_its_values_at_a_tiny_entry():
    a, change = torch.tensor([[0.7, 0.3 + 1e-5, 1e-9], [1, 2, 0]], dtype=torch.float64)
    project, h = Simplex(3).project, 1e-7
    right = (project(a + h * change) - project(a - h * change)) / (2 * h)
    assert torch.allclose(torch.func.jvp(project, (a,), (change,))[1], right, atol=1e-7)
