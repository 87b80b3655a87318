"""The moments of the draws, against closed forms, quadrature and importance sampling."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import integrate, special
from support import F64, MASS, PLANES, Cylinder

import manopt

slow = pytest.mark.slow


def draw(log_density, manifold, chains=200, count=50, dtype=F64, warmup=60, measure="volume"):
    x0 = manifold.random_point(chains, dtype=dtype)
    samples = manopt.sample(
        log_density, manifold, x0, count, warmup=warmup, measure=measure
    ).samples
    assert manifold.contains(samples).all()
    return samples


def score(values, expected, error=0.0):
    """The largest error of a mean, in standard errors, which the independent chains give."""
    means = values.double().mean(1)
    variance = means.var(0) / len(means)
    assert (variance < values.double().var((0, 1)) / 500).all(), "the chains hardly mix"
    return ((means.mean(0) - expected).abs() / (variance + error**2).sqrt()).max().item()


def expectation(statistic, density, low, high):
    weighted = integrate.quad(lambda t: statistic(t) * density(t), low, high)[0]
    return weighted / integrate.quad(density, low, high)[0]


def weighted_mean(values, log_weights):
    """An estimate by importance sampling, and its standard error."""
    weights = log_weights.softmax(0)
    mean = weights @ values
    return mean, (weights * (values - mean)).norm()


def trace(x):
    return x.diagonal(dim1=-2, dim2=-1).sum(-1).real


@pytest.mark.parametrize(
    ("n", "kappa", "dtype"),
    [
        (3, 5.0, torch.float32),
        pytest.param(2, 0.1, F64, marks=slow),
        pytest.param(50, 30.0, F64, marks=slow),
        pytest.param(4, 1e6, F64, marks=slow),
    ],
)
def test_von_mises_fisher(n, kappa, dtype):
    x = draw(lambda x: kappa * x[..., 0], manopt.Sphere(n), dtype=dtype)
    mean = special.ive(n / 2, kappa) / special.ive(n / 2 - 1, kappa)
    assert score(x[..., 0], mean) < 4
    assert score(x[..., 1] ** 2, mean / kappa) < 4


@slow
def test_matrix_fisher_on_rotations(dtype):
    """The normaliser is an integral of Bessel functions, and the mean its logarithmic slope."""
    rotations, s = manopt.SpecialOrthogonal(3), np.array([6.0, 2.0, -1.0])
    u, v = rotations.random_point(2, dtype=dtype)
    f = u * torch.tensor(s, dtype=dtype) @ v.T

    def mean(i):
        a, b = np.delete(s, i)

        def density(t):
            bessel = special.i0((a - b) * (1 - t) / 2) * special.i0((a + b) * (1 + t) / 2)
            return bessel * math.exp(s[i] * t)

        return expectation(lambda t: t, density, -1, 1)

    x = draw(lambda x: (f * x).sum((-2, -1)), rotations, dtype=dtype)
    assert score(u.T @ x @ v, torch.tensor([mean(i) for i in range(3)]).diag()) < 4


SCALE = torch.tensor([[4.0, 1.5, 0], [1.5, 1, 0], [0, 0, 0.05]], dtype=F64)


def wishart_score(measure, manifold, dtype=F64):
    freedom, precision = 7, SCALE.inverse().to(dtype)

    def log_density(x):
        return ((freedom - 4) * x.logdet() - trace(precision @ x)) / 2

    x = draw(log_density, manifold, 100, dtype=dtype, measure=measure)
    halves = special.digamma((freedom - np.arange(3)) / 2).sum()
    return max(score(x, freedom * SCALE), score(x.logdet(), halves + (2 * SCALE).logdet()))


@slow
@pytest.mark.parametrize("metric", ["affine-invariant", "log-euclidean", "log-cholesky"])
def test_wishart(metric, dtype):
    assert wishart_score("entries", manopt.SPD(3, metric=metric), dtype) < 4


@slow
def test_wishart_fails_with_the_wrong_measure():
    assert wishart_score("volume", manopt.SPD(3)) > 15


@slow
def test_complex_wishart():
    x = draw(
        lambda x: 3 * x.det().real.log() - trace(x),
        manopt.SPD(2, field="complex"),
        measure="entries",
    )
    assert score(trace(x), 10) < 4
    assert score(x[..., 0, 1].imag ** 2, 2.5) < 4


@slow
@pytest.mark.parametrize("metric", ["log-euclidean", "log-cholesky"])
def test_a_gaussian_in_a_flat_chart_of_spd(metric):
    spd, centre = manopt.SPD(2, metric=metric), SCALE[:2, :2]
    x = draw(lambda x: -2 * spd.dist(x, centre) ** 2, spd, 100, 40, warmup=50)
    assert score(4 * spd.dist(x, centre) ** 2, spd.dim) < 4


@slow
@pytest.mark.parametrize(
    ("space", "dtype"), [(manopt.PoincareBall(3), torch.float32), (manopt.Lorentz(2, c=2.0), F64)]
)
def test_a_gaussian_in_hyperbolic_distance(space, dtype):
    centre = space.random_point(dtype=dtype)
    squares = space.dist(draw(lambda x: -(space.dist(x, centre) ** 2), space, dtype=dtype), centre)
    squares = squares.square()

    def mean(radius):
        return expectation(np.square, lambda r: math.exp(-r * r) * radius(r) ** (space.n - 1), 0, 9)

    assert score(squares, mean(lambda r: math.sinh(space.c**0.5 * r))) < 4
    assert score(squares, mean(lambda r: r)) > 8  # With the volume of flat space.


def dirichlet_score(x, alpha):
    """Of x and of log x, which weighs the peak at 0."""
    alpha = alpha.double()
    logs = alpha.digamma() - alpha.sum().digamma()
    return max(score(x, alpha / alpha.sum()), score(x.log(), logs))


def test_a_sparse_dirichlet_law_of_torch():
    alpha = torch.tensor([0.1, 0.1, 0.8])
    law = torch.distributions.Dirichlet(alpha)
    x = draw(law.log_prob, manopt.Simplex(3), dtype=torch.float32, measure="entries")
    assert dirichlet_score(x, alpha) < 4


@slow
@pytest.mark.parametrize(("measure", "offset"), [("entries", 1), ("volume", 0.5)])
@pytest.mark.parametrize("alpha", [(0.2, 0.3), (0.15, 300, 1e4), (0.3, 2) * 20], ids=len)
def test_dirichlet_laws_under_either_measure(alpha, measure, offset, dtype):
    alpha = torch.tensor(alpha, dtype=dtype)
    manifold = manopt.Simplex(len(alpha))
    x = draw(lambda x: x.log() @ (alpha - offset), manifold, dtype=dtype, measure=measure)
    assert dirichlet_score(x, alpha) < 4


@slow
def test_concentrations_of_any_sizes_take_few_gradients_for_an_independent_draw():
    alpha, manifold = torch.logspace(0, 4, 10, dtype=F64), manopt.Simplex(10)
    law, x0 = torch.distributions.Dirichlet(alpha), manifold.random_point(200, dtype=F64)
    result = manopt.sample(law.log_prob, manifold, x0, 50, warmup=150, measure="entries")
    effective = law.variance / result.samples.mean(1).var(0)
    assert (50 * result.steps / effective).max() < 8


@slow
def test_a_dirichlet_law_that_the_dtype_cannot_hold_is_reported(dtype):
    """A sixth of the first entry's mass is below the least float32, and 1e-6 in float64."""
    law = torch.distributions.Dirichlet(torch.tensor([0.018, 1, 1], dtype=dtype))
    x0 = manopt.Simplex(3).random_point(20, dtype=dtype)
    result = manopt.sample(law.log_prob, manopt.Simplex(3), x0, 20, warmup=30, measure="entries")
    assert ("cut off" in result.message) == (dtype != F64)


@slow
def test_densities_in_the_entries_of_a_weighted_product(dtype):
    """A gamma law, a Dirichlet law, and Gaussians in the entries of the hyperbolic models."""
    alpha = torch.tensor([0.3, 2.0, 5.0], dtype=dtype)
    manifold = manopt.Product(
        (manopt.Positive(3), manopt.Simplex(3), manopt.PoincareBall(2, c=0.5), manopt.Lorentz(2)),
        weights=(4, 0.5, 1, 2),
    )

    def log_density(point):
        g, p, b, y = point
        plain = ((alpha - 1) * (g * p).log() - g).sum(-1)
        return plain - (20 * b**2 + y[..., 1:] ** 2 / 2).sum(-1)

    g, p, b, y = draw(log_density, manifold, dtype=dtype, measure="entries")
    assert score(g, alpha) < 4
    assert score(p, alpha / alpha.sum()) < 4
    assert score(b**2, 1 / 40) < 4
    assert score(y[..., 1:] ** 2, 1) < 4


@slow
@pytest.mark.parametrize(
    "manifold",
    [
        manopt.Stiefel(4, 2),
        manopt.Stiefel(4, 3, metric="canonical"),
        manopt.Stiefel(3, 2, field="complex"),
        manopt.Stiefel(5, 2, B=MASS),
        manopt.Orthogonal(3),
        manopt.Unitary(2),
        manopt.SpecialUnitary(3),
        manopt.Oblique(3, 2),
        manopt.ComplexCircle(2),
        manopt.Sphere(5, radius=2.0, subspace=PLANES, complement=True),
        manopt.Grassmann(5, 2),
        manopt.Grassmann(3, 1, field="complex"),
        manopt.Flag(4, (1, 3)),
        manopt.Flag(3, (1, 2, 3), field="complex"),
    ],
    ids=lambda manifold: repr(manifold)[:40],
)
def test_a_compact_manifold_against_weighted_uniform_points(manifold):
    uniform = manifold.random_point(40_000, dtype=F64)
    a = torch.randn(manifold.shape, dtype=uniform.dtype)
    if isinstance(manifold, manopt.Flag):
        a = torch.randn(manifold.n, 2, dtype=uniform.dtype)

    def log_density(x):
        if isinstance(manifold, manopt.Flag):
            spans = [a[:, i].conj() @ x[..., :k] for i, k in enumerate(manifold.signature[:2])]
            return torch.cat(spans, -1).abs().square().sum(-1) / 2
        if isinstance(manifold, manopt.Grassmann):
            return (a.mH @ x).abs().square().sum((-2, -1)) / 2
        return (a.conj() * x).real.flatten(-a.ndim).sum(-1)

    x = draw(log_density, manifold, 100, 40, warmup=25)
    values = log_density(uniform)
    assert score(log_density(x), *weighted_mean(values, values)) < 4
    assert score(log_density(x), values.mean()) > 8


@slow
def test_both_components_of_the_orthogonal_group_get_their_share():
    x0 = torch.eye(3, dtype=F64).expand(200, 3, 3)
    x = manopt.sample(lambda x: x.det() / 2, manopt.Orthogonal(3), x0, 80, warmup=20).samples
    assert score(x.det(), math.tanh(0.5)) < 4


@slow
def test_single_precision_reaches_the_posterior_of_a_million_data():
    count = 10**6  # Their mean is 3 and their variance 1.

    def log_posterior(p):
        return -count * (((p[0] - 3) ** 2 + 1) / (2 * p[1] ** 2) + p[1].log())

    manifold = manopt.Product((manopt.Euclidean(), manopt.Positive()))
    mean, _ = draw(log_posterior, manifold, dtype=torch.float32, warmup=200)
    assert score(count * (mean - 3) ** 2, 1) < 4


@slow
def test_a_sign_beside_a_line():
    manifold = manopt.Product((manopt.Sphere(1, radius=2.0), manopt.Euclidean()))
    sign, x = draw(lambda p: p[1] / 4 - (p[1] - p[0][..., 0] / 4) ** 2 / 2, manifold)
    assert score(sign, 2 * math.tanh(1 / 8)) < 4
    assert score(x, 1 / 4 + math.tanh(1 / 8) / 2) < 4


@slow
def test_plane_triangles_are_a_sphere_of_radius_one_half():
    shapes = manopt.KendallShape(3, 2)
    centre = shapes.random_point(dtype=F64)

    def height(x):
        overlap = torch.view_as_complex(x) @ torch.view_as_complex(centre).conj()
        return 2 * overlap.abs() ** 2 - 1

    x = draw(lambda x: 3 * height(x), shapes, warmup=25)
    assert score((2 * shapes.dist(x, centre)).cos(), 1 / math.tanh(3) - 1 / 3) < 4


@slow
@pytest.mark.parametrize("landmarks", [3, 5])
def test_shapes_in_space_have_the_volume_of_the_quotient(landmarks):
    """It is that of the pre-shapes, over the volume ∏ √(λᵢ + λⱼ) of each orbit."""
    shapes = manopt.KendallShape(landmarks, 3)

    def elongation(x):
        return (x.mT @ x).square().sum((-2, -1))

    uniform = shapes.random_point(100_000, dtype=F64)
    orbits = (1 - torch.linalg.eigvalsh(uniform.mT @ uniform)).log().sum(-1) / 2
    values = elongation(uniform)
    drawn = elongation(draw(lambda x: 2 * elongation(x), shapes, warmup=25))
    assert score(drawn, *weighted_mean(values, 2 * values - orbits)) < 4
    assert score(drawn, *weighted_mean(values, 2 * values)) > 8
    drawn = elongation(draw(lambda x: 2 * elongation(x), shapes, warmup=25, measure="entries"))
    assert score(drawn, *weighted_mean(values, 2 * values)) < 4


@slow
def test_the_entries_of_an_ellipse_have_its_arc_length():
    def speed(t):
        return math.hypot(3 * math.sin(t), math.cos(t))

    ellipse = manopt.Stiefel(2, 1, B=[[1 / 9, 0], [0, 1]])
    x = draw(lambda x: torch.zeros(len(x)), ellipse, warmup=25, measure="entries")
    assert score(x[..., 1, 0] ** 2, expectation(lambda t: math.sin(t) ** 2, speed, 0, math.pi)) < 4


@slow
def test_a_product_with_factors_of_very_different_scales():
    """The spread of a translation depends on a direction, and a rotation is uniform."""
    widths = torch.tensor([1e-3, 1.0, 1e3], dtype=F64)
    manifold = manopt.Product(
        {"flat": manopt.Euclidean(3), "u": manopt.Sphere(3), "pose": manopt.SpecialEuclidean(3)},
        weights={"flat": 1, "u": 100, "pose": 0.1},
    )

    def log_density(x):
        gaps = torch.cat([x["flat"] / widths, x["pose"][..., :3, 3] - 2 * x["u"]], -1)
        return 3 * x["u"][..., 0] - gaps.square().sum(-1) / 2

    x = draw(log_density, manifold, 100, warmup=120)
    mean = 1 / math.tanh(3) - 1 / 3
    assert score((x["flat"] / widths) ** 2, 1) < 4
    assert score(x["u"][..., 0], mean) < 4
    assert score(x["pose"][..., 0, 3], 2 * mean) < 4
    assert score(trace(x["pose"][..., :3, :3]) ** 2, 1) < 4


@slow
@pytest.mark.parametrize(
    "space", [manopt.Symmetric(3), manopt.SkewSymmetric(3), manopt.Euclidean(2, field="complex")]
)
def test_a_gaussian_in_a_linear_space(space):
    def square(x):
        return x.abs().square().flatten(-len(space.shape)).sum(-1)

    assert score(square(draw(lambda x: -square(x) / 2, space)), space.dim) < 4


@slow
def test_trajectories_that_leave_the_support_are_rejected_and_counted(either_path):
    def log_density(x):
        return torch.where(x > 0, -x * x / 2, -math.inf)

    result = manopt.sample(log_density, manopt.Euclidean(), torch.ones(300), 100, warmup=60)
    assert result.samples.min() > 0
    assert score(result.samples, math.sqrt(2 / math.pi)) < 4
    assert (result.divergences > 0).all()
    assert (result.divergences <= (100 * (1 - result.acceptance)).round()).all()


@slow
@pytest.mark.parametrize("field", ["real", "complex"])
def test_a_gradient_of_nan_cuts_nothing_off(field):
    def log_density(x):  # Below 0, the side of `where` that is not used makes the gradient NaN.
        t = x.real
        return -torch.where(t > 0, t.sqrt() ** 4, t * t) / 2 - (x - t).abs() ** 2

    space = manopt.Euclidean(field=field)
    x0 = space.random_point(300, dtype=F64) * 0 + 1
    x = manopt.sample(log_density, space, x0, 150, warmup=0).samples[:, 50:].real
    assert score(x, 0) < 4
    assert score(x * x, 1) < 4


@dataclass(frozen=True)
class Tube(Cylinder):
    def exp(self, x, v):
        angle = (x[..., 0] * v[..., 1] - x[..., 1] * v[..., 0]) / self.radius**2
        a, b, height = x.unbind(-1)
        ring = [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
        return torch.stack([*ring, height + v[..., 2]], -1)


@slow
def test_a_users_manifold():
    x = draw(lambda x: x[..., 0] - x[..., 2] ** 2 / 2, Tube(), count=30, warmup=30)
    assert score(x[..., 0], 2 * special.i1(2) / special.i0(2)) < 4
    assert score(x[..., 2] ** 2, 1) < 4


@slow
def test_an_exp_that_stops_at_a_wall_piles_nothing_there():
    class Interval(manopt.Euclidean):
        def project(self, a):
            return a.clamp(-1, 1)

        def to_tangent(self, x, a):
            return a

        def exp(self, x, v):
            return self.project(x + v)

    result = manopt.sample(lambda x: x, Interval(), torch.zeros(300, dtype=F64), 100, warmup=50)
    assert score(result.samples, 1 / math.tanh(1) - 1) < 4
