"""Second derivatives of functions of `dist` and `norm` at and near zero: right, or refused."""

import contextlib
import itertools
import math

import pytest
import torch
from derivatives import differences
from support import F64, MANIFOLDS, each
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev
from torch.utils.checkpoint import checkpoint

import manopt


def hvp(f, t):
    return torch.stack([functional.hvp(f, t, e)[1] for e in torch.eye(len(t), dtype=t.dtype)])


def dual_of_backward(f, t, create_graph):
    rows = []
    for e in torch.eye(len(t), dtype=t.dtype):
        with forward_ad.dual_level():
            s = forward_ad.make_dual(t.clone().requires_grad_(), e)
            (g,) = torch.autograd.grad(f(s), s, create_graph=create_graph)
            rows.append(forward_ad.unpack_dual(g).tangent)
    return torch.stack(rows)


def backward_of_dual(f, t):
    rows = []
    for e in torch.eye(len(t), dtype=t.dtype):
        with forward_ad.dual_level():
            s = t.clone().requires_grad_()
            slope = forward_ad.unpack_dual(f(forward_ad.make_dual(s, e))).tangent
        rows.extend(torch.autograd.grad(slope, s))
    return torch.stack(rows)


USUAL = {
    "two backward passes": functional.hessian,
    "func.hessian": lambda f, t: hessian(f)(t),
}
ALSO_RIGHT = {
    "hvp": hvp,
    "vectorized": lambda f, t: functional.hessian(f, t, vectorize=True),
    "func.hessian with a graph": lambda f, t: hessian(f)(t.clone().requires_grad_()),
    "jacrev of jacrev": lambda f, t: jacrev(jacrev(f))(t),
    "jacrev of grad": lambda f, t: jacrev(grad(f))(t),
}
OTHERS = {
    "forward strategy": lambda f, t: functional.hessian(
        f, t, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "jacfwd of jacfwd": lambda f, t: jacfwd(jacfwd(f))(t),
    "jacrev of jacfwd": lambda f, t: jacrev(jacfwd(f))(t),
    "dual of backward": lambda f, t: dual_of_backward(f, t, False),
    "dual of recorded backward": lambda f, t: dual_of_backward(f, t, True),
    "backward of dual": backward_of_dual,
}
MODES = USUAL | ALSO_RIGHT | OTHERS


def matern52(d):
    r = math.sqrt(5) * d / 0.7
    return 3 * (1 + r + r * r / 3) * (-r).exp()


# Of a function that gives the length anew at each call; and f″(0).
FUNCTIONS = {
    "Matérn 3/2": (lambda d: (1 + (a := d())) * (-a).exp(), -1),
    "product of two calls": (lambda d: d() * d(), 2),
    "Matérn 5/2": (lambda d: matern52(d()), -5 / 0.49),
    "two exponentials": (lambda d: (a := d()).exp() + (-a).exp(), 2),
    "square and cosine": (lambda d: 3 * (a := d()) ** 2 + a.cos(), 5),
}


def wrong_hessians(M, dtype, length, gap, functions, modes, count=4):
    """Each function and mode whose Hessian in two coordinates is not f″(0) times the metric.

    The batch of pairs is `gap` apart, and has random weights.
    """
    x = M.random_point(count, dtype=dtype)
    u, v, w = (M.random_tangent(x) for _ in range(3))
    weights = 0.5 + torch.rand(count, dtype=dtype)
    metric = torch.stack([M.inner(x, a, b) for a in (u, v) for b in (u, v)]).view(2, 2, -1)
    tol = 200 * torch.finfo(dtype).eps + 10 * gap + torch.finfo(dtype).eps ** 0.5 * (gap > 0)

    def measure(t):
        step = each(lambda a, b, c: t[0] * a + t[1] * b + gap * c, u, v, w)
        return M.norm(x, step) if length == "norm" else M.dist(x, M.retract(x, step))

    found = []
    for name, mode in itertools.product(functions, modes):
        function, second = FUNCTIONS[name]
        try:
            got = MODES[mode](
                lambda t, f=function: f(lambda: measure(t)) @ weights, torch.zeros(2, dtype=dtype)
            )
        except NotImplementedError as error:
            may_raise = mode in OTHERS or (mode, name) == ("hvp", "product of two calls")
            if not may_raise or "second derivative" not in str(error):
                found.append((name, mode, str(error)))
            continue
        error = (got / second - metric @ weights).abs().max() / weights.sum()
        if not error <= tol:
            found.append((name, mode, error.item()))
    return found


def gaps(dtype):
    eps = torch.finfo(dtype).eps
    return [0, 1e-25 if dtype != F64 else 1e-170, 3 * eps, 100 * eps, eps**0.6]


def lengths_of(M):
    x = M.random_point()
    with contextlib.suppress(NotImplementedError):
        M.dist(x, x)
        return ["dist", "norm"]
    return ["norm"]


def test_kernels_at_and_near_zero_on_a_sphere(dtype):
    for gap in gaps(dtype):
        assert not wrong_hessians(manopt.Sphere(3), dtype, "dist", gap, [*FUNCTIONS][:3], USUAL, 20)


def test_each_way_to_nest_derivatives_is_right_or_raises(dtype):
    for gap in 0, 100 * torch.finfo(dtype).eps:
        assert not wrong_hessians(manopt.Euclidean(3), dtype, "dist", gap, [*FUNCTIONS][:2], MODES)


# One of each geometry. torch's `vectorize=True` lacks operations that several of them use.
KINDS = {(type(M), getattr(M, "metric", None), M._variant is None): M for M in MANIFOLDS[::-1]}
UNUSUAL = [name for name in ALSO_RIGHT | OTHERS if name not in ("vectorized", "forward strategy")]


@pytest.mark.slow
@pytest.mark.parametrize("M", KINDS.values(), ids=repr)
def test_kernels_at_and_near_zero_on_every_manifold(M):
    """Each manifold gets the usual modes, and a draw of the rest."""

    def draw(options):
        return [*options][torch.randint(len(options), ())]

    torch.manual_seed(MANIFOLDS.index(M))
    for length in lengths_of(M):
        dtype, function = draw([torch.float32, F64]), draw(FUNCTIONS)
        gap = draw([0, draw(gaps(dtype))])
        assert not wrong_hessians(M, dtype, length, gap, [function], [*USUAL, draw(UNUSUAL)])


def plane(dtype, scale=1.0):
    """Euclidean space, a point of about that `scale`, and a unit vector."""
    x, u = torch.randn(2, 3, dtype=dtype)
    return manopt.Euclidean(3), scale * x, u / u.norm()


@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_a_steep_function_keeps_its_hessian_at_a_short_distance(scale, dtype):
    M, x, u = plane(dtype, scale)
    eps = torch.finfo(dtype).eps
    y = x + scale * eps**0.6 * u
    d = (y - x).double().norm()
    along = torch.outer(y - x, y - x).double() / d**2
    across = torch.eye(3) - along
    for f, right in (
        (lambda a: a, across / d),
        (torch.log, (across - along) / d**2),
        (lambda a: (a - 2 * d.item()) ** 2, 2 * (along - across)),
    ):
        for mode in *USUAL, "jacrev of jacrev":
            got = MODES[mode](lambda z, f=f: f(M.dist(x, z)), y)
            assert (got - right).abs().max() <= 3 * eps**0.5 * right.abs().max()


def test_a_kernel_has_its_hessian_at_every_scale(dtype):
    for scale, mode in itertools.product([1e-8, 1e6], USUAL.values()):
        M, x, u = plane(dtype, scale)
        y = x + scale * 3 * torch.finfo(dtype).eps * u
        got = mode(lambda z, M=M, x=x, s=scale: matern52(M.dist(x, z) / s), y) * scale**2
        assert torch.allclose(got, -5 / 0.49 * torch.eye(3, dtype=dtype), atol=1e-3)


def test_a_product_of_two_different_distances(dtype):
    M = manopt.Sphere(3)
    x = M.random_point(20, dtype=dtype)
    v = M.random_tangent(x)

    def f(t):
        return (M.dist(x, M.exp(x, t * v)) * M.dist(M.exp(x, -3 * t * v), x)).mean()

    for mode in USUAL.values():
        assert mode(f, torch.zeros((), dtype=dtype)).item() == pytest.approx(6, rel=1e-5)
    with pytest.raises(NotImplementedError, match="cannot find"):
        hvp(f, torch.zeros(1, dtype=dtype))


def test_first_derivatives_by_two_backward_passes_are_those_of_one(dtype):
    M, x, u = plane(dtype)
    y = torch.stack([x, x.nextafter(2 * x)])
    (right,) = torch.autograd.grad(M.dist(x, y.requires_grad_()).sum(), y)
    got = functional.jvp(lambda z: M.dist(x, z), y, u.expand(2, 3))[1]
    assert torch.allclose(got, right @ u, atol=1e-6)


def test_the_hessian_of_a_kernel_at_zero_has_a_gradient_for_its_length_scale():
    M, x, _ = plane(F64)
    scale = torch.tensor(0.5, dtype=F64, requires_grad=True)
    curvature = functional.hessian(lambda y: matern52(M.dist(x, y) / scale), x, create_graph=True)
    curvature.trace().backward()
    assert scale.grad.item() == pytest.approx(3 * 2 * 5 / 0.49 / 0.5**3)


def derivatives_at_zero(f, dtype):
    t = torch.zeros((), dtype=dtype, requires_grad=True)
    y = f(t)
    while True:
        (y,) = torch.autograd.grad(y, t, create_graph=True)
        yield y.item()


@pytest.mark.parametrize(
    "M",
    [
        manopt.Euclidean(3),
        manopt.Lorentz(3),
        manopt.Sphere(3),
        manopt.SPD(2),
        manopt.SpecialOrthogonal(3),
        manopt.Grassmann(4, 2),
    ],
    ids=repr,
)
def test_a_third_derivative_at_zero_is_right_and_a_fourth_raises(M, dtype):
    x = M.random_point(12, dtype=dtype)
    v = M.random_tangent(x)

    def along(function):
        """The distance is |t + t²|, so this is f″(0) (t² + 3t³) / 2, up to t⁴."""

        def f(t):
            d = function(lambda: M.dist(x, M.exp(x, (t + t * t) * v)))
            return (1 + t) * d.mean()

        return derivatives_at_zero(f, dtype)

    for name in "Matérn 5/2", "square and cosine":
        function, second = FUNCTIONS[name]
        found = along(function)
        assert [*itertools.islice(found, 1, 3)] == pytest.approx([second, 9 * second], rel=1e-4)
        with pytest.raises(NotImplementedError, match="fourth derivative"):
            next(found)
    with pytest.raises(NotImplementedError, match="third of a product"):
        [*itertools.islice(along(lambda d: d() * d()), 3)]


def test_the_hessian_of_a_product_of_two_calls_has_a_gradient_for_its_weight():
    M, x, _ = plane(F64)
    weight = torch.tensor(0.5, dtype=F64, requires_grad=True)
    curvature = functional.hessian(
        lambda y: weight**2 * M.dist(x, y) * M.dist(x, y), x, create_graph=True
    )
    assert torch.autograd.grad(curvature.trace(), weight)[0].item() == pytest.approx(6)


def test_a_slope_that_is_rounded_to_zero_raises_and_a_spring_at_rest_does_not(dtype):
    M, x, u = plane(dtype)
    eps = torch.finfo(dtype).eps
    y = x + 300 * eps * x.norm() * u
    rest = M.dist(x, y)
    along = torch.outer(y - x, y - x) / rest**2
    for mode in USUAL.values():
        with pytest.raises(NotImplementedError, match="far wider"):
            mode(lambda z: FUNCTIONS["Matérn 3/2"][0](lambda: M.dist(x, z) / 1e6), y)
        assert torch.allclose(mode(lambda z: (M.dist(x, z) - rest) ** 2, y), 2 * along, atol=1e-4)


def test_several_gradients_of_one_distance_are_right_or_raise():
    M, x, u = plane(F64)
    y, w = x.clone().requires_grad_(), torch.randn(3, dtype=F64)

    def second(f, g):
        a, b = (torch.autograd.grad(value, y, create_graph=True)[0] for value in (f, g))
        return torch.autograd.grad(a @ u + b @ w, y)[0]

    d = M.dist(x, y)
    assert torch.allclose(second(d**2, d.cos()), 2 * u - w)
    d, e = M.dist(x, y), M.dist(x, y)
    with pytest.raises(NotImplementedError, match="cannot find"):
        second(d * e, d.cos())


@pytest.mark.slow
def test_compiled_second_derivatives_run_eagerly(compiler):
    M, x, u = plane(F64)

    def kernel(t):
        return FUNCTIONS["Matérn 3/2"][0](lambda: M.dist(x, x + t * u))

    for twice in hessian, lambda f: grad(grad(f)):
        torch.compiler.reset()
        got = torch.compile(twice(kernel), backend="aot_eager")(torch.zeros((), dtype=F64))
        assert got.item() == pytest.approx(-1)


@pytest.mark.parametrize("M", [manopt.Euclidean(4), manopt.Oblique(2, 2)], ids=repr)
def test_a_kink_is_refused_in_every_mode(M):
    x = M.random_point(dtype=F64)
    for mode in MODES.values():
        with pytest.raises(NotImplementedError, match="second derivative"):
            mode(lambda y: M.dist(x, y.view(M.shape)), x.flatten().clone())


def test_a_checkpoint_keeps_the_second_derivative():
    M, x, _ = plane(F64)
    got = functional.hessian(lambda y: checkpoint(M.dist, x, y, use_reentrant=False) ** 2, x)
    assert torch.allclose(got, 2 * torch.eye(3, dtype=F64))


def test_the_diagonal_of_a_table_on_a_product_is_no_kink_in_any_mode():
    M = manopt.Oblique(3, 2)
    x = M.random_point(3, dtype=F64)
    v, apart = M.random_tangent(x), 1 - torch.eye(3, dtype=F64)

    def table(t):
        y = M.retract(x, t[0] * v)
        return M.dist(y[:, None], y)

    t = torch.zeros(1, dtype=F64)
    right = differences(lambda s: (apart * table(s)).sum(), t)[1].item()
    for name, mode in MODES.items():
        assert mode(lambda s: table(s).sum(), t).item() == pytest.approx(right, abs=1e-5), name
