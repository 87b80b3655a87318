"""Derivatives of matrix functions, of SPD's maps and of the SPD layers, above all at ties."""

import mpmath
import pytest
import torch
from support import F64
from test_spd_layers import covariances, near, with_spectrum
from torch import nn
from torch.func import jacfwd, jacrev

import manopt
from manopt.manifolds._linalg import spectral
from manopt.nn import BiMap, LogEig, ReEig, SPDBatchNorm

METRICS = ["affine-invariant", "log-euclidean", "bures-wasserstein", "log-cholesky"]
FUNCTIONS = {
    "EXP": (spectral.EXP, mpmath.exp),
    "LOG": (spectral.LOG, mpmath.log),
    "SQRT": (spectral.SQRT, mpmath.sqrt),
    "INVERSE_SQRT": (spectral.INVERSE_SQRT, lambda a: 1 / mpmath.sqrt(a)),
    "Floor": (spectral.Floor(2.0), lambda a: max(a, 2)),
}


def backward(f):
    """The derivative by `torch.autograd`, where `jacrev` is that of `torch.func`."""

    def derivative(t):
        t = t if t.requires_grad else t.clone().requires_grad_()
        return torch.autograd.grad(f(t), t, create_graph=True)[0]

    return derivative


MODES = [(backward, backward), (jacfwd, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd)]
ZERO = torch.zeros((), dtype=F64)


def directions(count, *shape):
    a = torch.randn(count, *shape, dtype=F64)
    return (a + a.mT) / 2


def exact_derivatives(function, x, u, v, c):
    """The first two of t ↦ ⟨c, f(x + tu + t²v)⟩ at 0, by differences with 80 digits."""
    with mpmath.workdps(80):
        x, u, v, c = (mpmath.matrix(a.tolist()) for a in (x, u, v, c))

        def f(t):
            values, q = mpmath.eigsy(x + t * u + t * t * v)
            return sum(function(a) * (q.T * c * q)[i, i] for i, a in enumerate(values))

        h = mpmath.mpf(10) ** -25
        low, middle, high = f(-h), f(0), f(h)
        return float((high - low) / (2 * h)), float((high - 2 * middle + low) / h**2)


def differences(f, h=1e-3):
    a, b, c, d, e = (f(ZERO + k * h).item() for k in (-2, -1, 0, 1, 2))
    return (8 * (d - b) + a - e) / (12 * h), (16 * (b + d) - a - e - 30 * c) / (12 * h * h)


def agree(f, expected, tol, modes=MODES):
    for outer, inner in modes:
        got = inner(f)(ZERO).item(), outer(inner(f))(ZERO).item()
        assert got == pytest.approx(expected, rel=tol, abs=tol), (outer, inner)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matrix_functions_as_eigenvalues_meet(name):
    ours, scalar = FUNCTIONS[name]
    u, v, c = directions(3, 4, 4)
    for gap in (0, 1e-15, 1e-11, 1e-7, 5e-5, 2e-4, 1e-2):
        x = with_spectrum([1, 1 + gap, 1 + 2 * gap, 3])

        def f(t, x=x):
            return (c * spectral.spectrum(x + t * u + t * t * v).of(ours)).sum()

        agree(f, exact_derivatives(scalar, x, u, v, c), 1e-10, MODES[:1] if gap else MODES)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_a_second_derivative_at_extreme_scales(scale):
    def f(t):
        return spectral.spectrum(scale * (1 + t) * torch.eye(2, dtype=F64)).of(spectral.LOG)[0, 0]

    agree(f, (1, -1), 1e-12, MODES[:1])


@pytest.mark.parametrize(
    "values",
    [[1, 1, 1, 1], [0, 0, 0, 2], [-1e-3, 1e-3, 1, 1 + 1e-9], [0.01 - 1e-9, 0.01 + 1e-9, 1, 1]],
    ids=["identity", "rank one", "two clamped", "astride the floor"],
)
def test_reeig_into_logeig_against_mpmath(values):
    x, (u, v, c) = with_spectrum(values), directions(3, 4, 4)
    expected = exact_derivatives(lambda a: mpmath.log(max(a, 0.01)), x, u, v, c)

    def f(t):
        return (c * LogEig()(ReEig(0.01)(x + t * u + t * t * v))).sum()

    # Astride the floor, an eigenvalue's rounding is a millionth of the gap.
    agree(f, expected, 1e-5 if values[1] > 0.01 > values[0] else 1e-10, MODES[:1])


def test_rank_deficient_covariances_in_float32():
    x, (u, c) = covariances(n=5, samples=2).float(), directions(2, 5, 5)
    expected = exact_derivatives(lambda a: mpmath.log(max(a, 1e-3)), x, u, 0 * u, c)[0]
    (gradient,) = torch.autograd.grad(LogEig()(ReEig(1e-3)(x.requires_grad_())), x, c.float())
    assert (gradient * u).sum().item() == pytest.approx(expected, rel=1e-4)


BATCHES = {
    "identities": lambda: torch.eye(3, dtype=F64).repeat(3, 1, 1),
    "ties": lambda: with_spectrum([0.2, 0.2, 3], 3),
    "general": lambda: covariances(3, n=3, samples=6),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "training"), [*((batch, True) for batch in BATCHES), ("identities", False)]
)
def test_a_whole_network_in_every_mode(batch, training):
    norm = SPDBatchNorm(3, track_running_stats=not training)
    model = nn.Sequential(BiMap(3, 3), norm, ReEig(0.6), LogEig()).double().train(training)
    manopt.nn.project_(model)
    x, (u, v, c) = BATCHES[batch](), directions(3, 3, 3, 3) / 4
    start = {key: value.detach() for key, value in model.named_parameters()}

    def call(x, *values):
        return torch.func.functional_call(model, dict(zip(start, values, strict=True)), x)

    def f(t):
        return (c * call(x + t * u + t * t * v, *(a + t * v[0] for a in start.values()))).sum()

    agree(f, differences(f), 1e-6, MODES if batch == "ties" else MODES[:1])
    inputs = [a.clone().requires_grad_() for a in (x, *start.values())]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_the_gradient_flows_through_the_batch_mean():
    x, layer = BATCHES["ties"]().requires_grad_(), SPDBatchNorm(3, dtype=F64)
    assert torch.autograd.gradcheck(layer, x, fast_mode=True)
    (gradient,) = torch.autograd.grad(layer(x)[0, 0, 1], x)
    assert gradient[1:].norm() > 0.01 > 1e-10 > (gradient * x).sum().abs()  # No scale matters.


@pytest.mark.slow
def test_a_third_derivative_of_the_batch_mean():
    x, (u, c), layer = BATCHES["ties"](), directions(2, 3, 3, 3) / 4, SPDBatchNorm(3, dtype=F64)
    first = backward(lambda t: (c * layer(x + t * u)).sum())
    agree(first, differences(first), 1e-6, MODES[:1])


@pytest.mark.slow
@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("metric", METRICS)
def test_the_maps_of_spd_where_points_and_eigenvalues_meet(metric, field):
    M = manopt.SPD(3, metric=metric, field=field)
    identity = torch.eye(3, dtype=F64 if field == "real" else torch.complex128)
    x = identity if field == "complex" else with_spectrum([2, 2, 5])
    u, v, c = M.to_tangent(x, torch.randn(3, 3, 3, dtype=x.dtype))

    def log(t):
        return (c * M.log(x + t * u + t * t * v, x + t * v)).sum().real

    def exp(t):
        return (c * M.exp(x + t * u, t * v + t * t * u)).sum().real

    for f in log, exp, lambda t: M.dist(x + t * u, 2 * x + t * v):
        modes = MODES[:1] if field == "complex" else [MODES[0], MODES[3]]
        agree(f, differences(f), 1e-6, modes)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_a_squared_distance_from_a_point_to_itself(metric):
    M, x, (u, v) = manopt.SPD(3, metric=metric), with_spectrum([2, 2, 5]), directions(2, 3, 3)
    ends = torch.stack([x, 2 * x])

    def dist(t):
        return M.dist(x + t * u, ends + t * v)

    def square(t):
        w = M.log(x + t * u, x + t * v)
        return M.inner(x + t * u, w, w)

    expected = 0, 2 * M.inner(x, u - v, u - v).item()
    agree(square, expected, 1e-10, MODES[1:2])
    agree(lambda t: dist(t)[0] ** 2, expected, 1e-10, MODES[:1])
    for f in lambda t: (dist(t).cosh().sum() * (1 + t)).log(), lambda t: dist(t)[1]:
        agree(f, differences(f), 1e-6, MODES[:1])


def test_the_second_derivative_of_a_projection():
    x, (u, c) = with_spectrum([-1, -1, 2, 2]), directions(2, 4, 4)

    def f(t):
        return (c * manopt.SPD(4).project(x + t * u)).sum()

    near(backward(backward(f))(ZERO), differences(f)[1], 1e-6)


@pytest.mark.slow
def test_compiled_transforms_give_no_false_zero(compiler):
    x, (u, c) = BATCHES["ties"](), directions(2, 3, 3, 3) / 4
    norm = SPDBatchNorm(3, affine=False, track_running_stats=False)

    def log(t):
        return (c * spectral.spectrum(x + t * u).of(spectral.LOG)).sum()

    def normalised(t):
        return (c * norm(x + t * u)).sum()

    def compiled(f, **options):
        torch.compiler.reset()
        return torch.compile(f, backend="aot_eager", **options)(ZERO)

    for transform in jacfwd, torch.func.grad:
        near(compiled(transform(log), fullgraph=True), differences(log)[0], 1e-8)
    near(compiled(torch.func.grad(torch.func.grad(log))), differences(log)[1], 1e-6)
    near(compiled(jacfwd(normalised)), differences(normalised)[0], 1e-8)
