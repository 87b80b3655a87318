"""What `Langevin` samples, against closed forms and quadrature, by many chains at once."""

import math

import pytest
import torch
from scipy import integrate, special
from support import F64, MANIFOLDS, MASS, close, has

import manopt
from manopt import SPD, Euclidean, Langevin, Product, Sphere, Stiefel
from manopt.manifolds._diffusion import Diffusion, obstacle

pytestmark = pytest.mark.slow
momenta = pytest.mark.parametrize("momentum", [0.0, 0.7])


def average(M, cost, statistic, momentum, rate, *, chains=500, steps=300, x=None, **options):
    """The mean of a statistic over the chains and the last two thirds of the run."""
    x = M.random_point(chains, dtype=F64) if x is None else x
    found = []

    def keep(i, x, _):
        if i >= steps // 3 and i % 4 == 0:
            found.append(statistic(x).mean(0))

    rates = rate if callable(rate) else rate * (1 - momentum)
    gradient = cost and manopt.gradient(lambda x: cost(x).sum())
    stepper = Langevin(M, momentum=momentum, **{"measure": "volume"} | options)
    stepper.many_steps(rates, steps, gradient or torch.zeros_like, x, callback=keep)
    return torch.stack(found).mean(0)


def expectation(f, density, low, high):
    total = integrate.quad(density, low, high)[0]
    return integrate.quad(lambda t: f(t) * density(t), low, high)[0] / total


def squares(x):
    return x.abs().square().flatten(1).sum(1)


def trace(x):
    return x.diagonal(0, -2, -1).sum(-1).real


@momenta
@pytest.mark.parametrize(
    "M",
    [
        Euclidean(3),
        Euclidean(2, field="complex"),
        manopt.Symmetric(3),
        manopt.PSDFixedRank(4, 2),
        manopt.FixedRank(4, 3, 1),
    ],
    ids=repr,
)
def test_a_gaussian_on_a_cone_has_the_temperature_in_each_dimension(M, momentum):
    size = (lambda x: squares(M.to_dense(x))) if isinstance(M, manopt.FixedRank) else squares
    found = average(M, lambda x: size(x) / 2, size, momentum, 0.04, temperature=0.3)
    assert found == pytest.approx(0.3 * M.dim, rel=0.05)


@momenta
@pytest.mark.parametrize(
    "rates", [lambda i: (0.001, 0.04)[i % 2], lambda i: 0.04 * (i % 10 < 5)], ids=["flips", "rests"]
)
def test_the_law_holds_while_the_rate_changes(rates, momentum):
    x = torch.randn(4000, 2, dtype=F64)
    found = average(Euclidean(2), lambda x: squares(x) / 2, squares, momentum, rates, x=x)
    assert found == pytest.approx(2, rel=0.04)


@momenta
def test_von_mises_fisher_beside_a_gaussian_in_a_weighted_product(momentum):
    M = Product((Sphere(3, radius=2.0), Euclidean(2)), weights=(0.25, 3.0))

    def cost(x):
        return -1.5 * x[0][:, 0] + 2 * squares(x[1])

    def statistic(x):
        return torch.stack([x[0][:, 0] / 2, squares(x[1])], 1)

    found = average(M, cost, statistic, momentum, 0.02, chains=2000)
    close(found, torch.tensor([1 / math.tanh(3) - 1 / 3, 0.5], dtype=F64), 0.015)


@momenta
def test_the_optimizer_finds_a_posterior_from_minibatches(momentum):
    # Each row is a chain. Directions of length 2 have von Mises–Fisher data, and means normal data.
    count, chains = 40, 600
    data = torch.randn(count, 3, dtype=F64) * 0.1
    data += torch.tensor([0.05, 0, 0]) - data.mean(0)
    layer = manopt.nn.orthogonal(torch.nn.Linear(3, chains, dtype=F64), blocks=chains, scale=2.0)
    groups = [{"params": [layer.weight], "lr": 2.0}, {"params": [layer.bias], "weight_decay": 1.0}]
    optimizer = manopt.optim.RiemannianLangevin(groups, 0.03, 1 / count, momentum)
    for group in optimizer.param_groups:
        group["lr"] *= 1 - momentum
    found = []
    for _ in range(300):
        batch = data[torch.randint(count, (chains, 20))]
        optimizer.zero_grad()
        fit = (batch @ layer.weight[..., None])[..., 0] - (batch[..., 0].T - layer.bias).T ** 2 / 2
        (-fit.mean(1).sum()).backward()
        optimizer.step()
        found.append(torch.stack([layer.weight[:, 0] / 2, layer.bias]).detach())
    cosines, means = torch.cat(found[150:], 1)
    assert cosines.mean() == pytest.approx(1 / math.tanh(4) - 1 / 4, abs=0.02)  # κ = 2 · 40 · 0.05.
    assert means.mean() == pytest.approx(0.05 / 2, abs=0.005)
    assert means.var() == pytest.approx(1 / (2 * count), rel=0.07)


def test_momentum_keeps_its_energy_on_a_large_sphere():
    mean = special.ive(25, 20) / special.ive(24, 20)

    def first(x):
        return x[:, 0]

    found = average(Sphere(50), lambda x: -20 * first(x), first, 0.95, 0.004)
    assert found == pytest.approx(mean, rel=0.03)


@momenta
@pytest.mark.parametrize(
    "M",
    [
        manopt.SpecialOrthogonal(3),
        Stiefel(3, 3, metric="canonical", retraction="qr"),
    ],
    ids=repr,
)
def test_matrix_fisher_on_rotations(M, momentum):
    def density(angle):
        return (1 - math.cos(angle)) * math.exp(3 * math.cos(angle))

    mean = expectation(lambda angle: (1 + 2 * math.cos(angle)) / 3, density, 0, math.pi)
    eye = torch.eye(3, dtype=F64)
    start = eye.repeat(700, 1, 1)
    found = average(M, lambda x: -1.5 * trace(x), lambda x: x, momentum, 0.025, x=start)
    close(found, mean * eye, 0.03)


@momenta
@pytest.mark.parametrize("options", [{"retraction": "qr"}, {"metric": "canonical"}, {"B": MASS}])
def test_a_column_of_a_frame_is_von_mises_fisher(options, momentum):
    root = torch.linalg.cholesky(MASS) if "B" in options else torch.eye(5, dtype=F64)

    def entry(x):
        return x[..., 1] @ root[:, 0]

    found = average(Stiefel(5, 2, **options), lambda x: -3 * entry(x), entry, momentum, 0.012)
    assert found == pytest.approx(special.ive(2.5, 3) / special.ive(1.5, 3), abs=0.025)


@momenta
@pytest.mark.parametrize(("measure", "power"), [("entries", 1.5), ("volume", 3)])
def test_wishart(measure, power, momentum):
    # The invariant volume is det(x)^(−3/2) times Lebesgue's.
    scale = torch.tensor([[2.0, 0.5], [0.5, 1.0]], dtype=F64)

    def cost(x):
        return trace(torch.linalg.solve(scale, x)) / 2 - power * torch.logdet(x)

    start = 6 * scale.repeat(700, 1, 1)
    found = average(SPD(2), cost, lambda x: x, momentum, 0.02, x=start, measure=measure)
    close(found / 6, scale, 0.06)


@momenta
def test_gamma_laws_in_the_entries_at_any_temperature_and_weight(momentum, dtype):
    line = manopt.Positive()
    M = Product((line, line), weights=(0.5, 2.0))

    def cost(x):  # Over the temperature, that of the shape 3 and the rate 2.
        return sum(0.5 * (a - a.log()) for a in x)

    options = {"x": M.random_point(2000, dtype=dtype), "temperature": 0.25, "measure": "entries"}
    found = average(M, cost, lambda x: torch.stack(x, 1), momentum, 0.05, steps=400, **options)
    close(found, torch.full_like(found, 1.5), 0.04)


def test_densities_in_the_entries_of_manifolds_with_a_boundary():
    def mean(M, cost, statistic, rate):
        return average(M, cost, statistic, 0.0, rate, steps=600, measure="entries")

    alpha = torch.tensor([2.0, 3.0, 5.0], dtype=F64)
    found = mean(manopt.Simplex(3), lambda x: (1 - alpha) * x.log(), lambda x: x, 0.004)
    close(found, alpha / 10, 0.008)
    # An entry has the law Beta(3, 3).
    found = mean(manopt.DoublyStochastic(2), lambda x: -x.log(), lambda x: (x - 0.5) ** 2, 0.01)
    close(found, torch.full_like(found, 1 / 28), 0.003)
    bures = SPD(2, metric="bures-wasserstein")
    found = mean(bures, lambda x: trace(x) / 2 - 1.5 * x.logdet(), trace, 0.02)
    assert found == pytest.approx(12, rel=0.05)


@momenta
def test_weight_decay_is_a_normal_prior_on_the_entries(momentum):
    weight = torch.nn.Parameter(torch.ones(10000))
    group = {"params": [weight], "manifold": manopt.Positive()}
    optimizer = manopt.optim.RiemannianLangevin(
        [group], 0.04 * (1 - momentum), 0.5, momentum, weight_decay=2.0, measure="entries"
    )
    for _ in range(400):
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
    assert weight.detach().mean() == pytest.approx(0.5 * math.sqrt(2 / math.pi), rel=0.04)


@momenta
@pytest.mark.parametrize(
    "M",
    [SPD(2, metric="log-euclidean"), SPD(2, metric="log-cholesky"), manopt.Positive(3)],
    ids=repr,
)
def test_a_gaussian_in_a_flat_chart(M, momentum):
    centre = M.random_point(dtype=F64)

    def square(x):
        return M.dist(centre, x).square()

    found = average(M, lambda x: square(x) / 2, square, momentum, 0.05, steps=200)
    assert found == pytest.approx(3, rel=0.06)


@momenta
@pytest.mark.parametrize("M", [manopt.PoincareBall(3), manopt.Lorentz(3, c=0.5)], ids=repr)
def test_a_gaussian_in_hyperbolic_distance(M, momentum):
    def density(r):
        return math.exp(-r * r) * math.sinh(M.c**0.5 * r) ** 2

    def square(x):
        return M.dist(M.origin(dtype=F64), x).square()

    found = average(M, square, square, momentum, 0.02, chains=1000, steps=400)
    assert found == pytest.approx(expectation(lambda r: r * r, density, 0, 10), rel=0.06)


def test_manifolds_with_a_boundary():
    # Fisher's volume is Dirichlet(½, …, ½); Bures' scales as tr(x) to half the dimension.
    found = average(manopt.Simplex(3), None, lambda x: x.square(), 0.0, 0.03, chains=2000)
    close(found, torch.full_like(found, 0.2), 0.01)
    found = average(manopt.DoublyStochastic(2), None, lambda x: x.square(), 0.0, 0.05)
    close(found, torch.full_like(found, 0.375), 0.02)
    found = average(SPD(2, metric="bures-wasserstein"), lambda x: trace(x) / 2, trace, 0.0, 0.04)
    assert found == pytest.approx(3, rel=0.05)


class Ellipse(manopt.Manifold):
    """Its `project` scales, and so finds no nearest point."""

    shape, dim, axes = (2,), 1, torch.tensor([2.0, 1.0], dtype=F64)

    def project(self, a):
        return a / (a / self.axes).norm(dim=-1, keepdim=True)

    def to_tangent(self, x, a):
        normal = torch.nn.functional.normalize(x / self.axes**2, dim=-1)
        return a - (a * normal).sum(-1, keepdim=True) * normal


@momenta
def test_a_retraction_of_first_order_leaves_no_bias(momentum):
    def speed(t):
        return math.hypot(2 * math.sin(t), math.cos(t))

    mean = expectation(lambda t: math.cos(t) ** 2, speed, 0, math.pi)
    found = average(Ellipse(), None, lambda x: x[:, 0] ** 2 / 4, momentum, 0.01, chains=4000)
    assert found == pytest.approx(mean, abs=0.012)


SAMPLED = [m for m in MANIFOLDS if not (m._composite or obstacle(m, False)) and m.dim]


@pytest.mark.parametrize("own_coordinates", [False, True])
@pytest.mark.parametrize("M", SAMPLED, ids=repr)
def test_the_noise_is_standard_in_the_metric(M, own_coordinates):
    x = M.random_point(dtype=F64)
    axes = torch.eye(x.numel(), dtype=x.dtype).view(x.numel(), *x.shape)
    axes = torch.cat([axes, 1j * axes]) if x.is_complex() else axes
    xs, motion = x.expand_as(axes), M._motion(own_coordinates)
    noise = motion.decode(xs, Diffusion(M, motion).noise(xs, axes))
    assert M.is_tangent(x, noise).all()
    u = M.random_tangent(x)
    assert M.inner(x, noise, u).square().sum() == pytest.approx(1)
    assert M.inner(x, noise, noise).sum() == pytest.approx(M.dim)


@pytest.mark.parametrize("M", [m for m in SAMPLED if has(m, "log")], ids=repr)
def test_the_walk_has_no_drift_of_its_own(M):
    x = M.random_point(dtype=F64)
    axes = torch.eye(x.numel(), dtype=x.dtype).view(x.numel(), *x.shape)
    axes = torch.cat([axes, -axes, *([1j * axes, -1j * axes] if x.is_complex() else [])])
    xs, motion = x.expand_as(axes), M._motion(False)
    walk = Diffusion(M, motion)
    y, _ = walk.travel(motion.locate(xs), 1e-3 * walk.noise(xs, axes), [], None)
    assert M.norm(x, M.log(x, y).sum(0)) < 1e-3 * 1e-6


@pytest.mark.parametrize("length", [1, 3])
def test_to_start_anew_with_momentum_keeps_the_temperature(length):
    x, stepper = torch.zeros(20000), Langevin(Euclidean(), 2.0, 0.8)
    for _ in range(150):
        x, _ = stepper.many_steps(0.04, length, lambda x: x, x)
    assert x.var() == pytest.approx(2, rel=0.04)


def test_a_parameter_that_half_of_the_minibatches_use_is_sampled_or_refused():
    def variance(set_to_none):
        shared, rare = (torch.nn.Parameter(torch.zeros(10000)) for _ in range(2))
        optimizer = manopt.optim.RiemannianLangevin([{"params": shared}, {"params": rare}], 0.02)
        for i in range(200):
            optimizer.zero_grad(set_to_none)
            (shared.square() / 2 + (rare.square() if i % 2 else 0)).sum().backward()
            optimizer.step()
        return rare.detach().var()

    assert variance(False) == pytest.approx(1, rel=0.06)
    with pytest.raises(ValueError, match="set_to_none=False"):
        variance(True)
