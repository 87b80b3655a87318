"""Sampling of densities that are singular at a boundary, against closed forms."""

import pytest
import torch
from scipy import stats
from support import F64, close

import manopt
from manopt import SPD, DoublyStochastic, Langevin, Product, Simplex
from manopt.steppers._boundary import _squared_bessel

slow = pytest.mark.slow
BURES = SPD(2, metric="bures-wasserstein")


def draws(alpha, count):
    return torch.distributions.Dirichlet(alpha).sample((count,)).clamp_min(1e-15)


def check_dirichlet(x, alpha):
    """The means of x, x² and x^0.1, to within 4.5 standard errors."""
    alpha, total = alpha.double(), alpha.double().sum()

    def moment(k):
        logs = (alpha + k).lgamma() - alpha.lgamma() + total.lgamma() - (total + k).lgamma()
        return logs.exp()

    for k in (0.1, 1, 2):
        error = ((moment(2 * k) - moment(k) ** 2) / len(x)).sqrt()
        assert ((x.double().pow(k).mean(0) - moment(k)).abs() < 4.5 * error).all()


def wishart_gradient(freedom):
    return lambda x: torch.eye(2) / 2 - (freedom - 3) / 2 * x.inverse()


@pytest.mark.parametrize("alpha", [0.05, 0.4, 3.0])
@pytest.mark.parametrize("start", [0.001, 0.02, 0.2])
def test_the_bessel_step_is_a_noncentral_chi_square(alpha, start):
    x, a, time = torch.tensor([start, alpha, 0.01], dtype=F64)
    y = _squared_bessel(x, a, time, torch.randn(6, 20000, dtype=F64))
    assert stats.kstest(200 * y, stats.ncx2(2 * alpha, 200 * start).cdf).statistic < 0.015


def test_a_sparse_dirichlet_law_is_kept(dtype):
    alpha = torch.tensor([0.1, 0.1, 0.8], dtype=dtype)
    stepper = Langevin(Simplex(3), measure="entries")
    x, _ = stepper.many_steps(0.01, 40, lambda x: (1 - alpha) / x, draws(alpha, 2000))
    check_dirichlet(x, alpha)


@slow
@pytest.mark.parametrize("seed", range(4))
def test_generated_dirichlet_laws_are_reached(seed, dtype):
    torch.manual_seed(seed)
    size, measure = (2, 3, 5, 12)[seed], ("entries", "volume")[seed % 2]
    alpha = (0.05 * 60 ** torch.rand(size)).to(dtype)
    temperature, weight = (4 ** (2 * torch.rand(2) - 1)).tolist()
    power = alpha - (1 if measure == "entries" else 0.5)
    M = Product((Simplex(size),), weights=(weight,))
    rate = 0.02 / max(alpha.sum().item(), 1) * weight / temperature
    (x,), _ = Langevin(M, temperature, measure=measure).many_steps(
        rate, 600, lambda x: (-temperature * power / x[0],), M.random_point(1000, dtype=dtype)
    )
    check_dirichlet(x, alpha)


@slow
def test_the_optimizer_finds_a_sparse_posterior_from_minibatches():
    alpha, counts = torch.full((4,), 0.1), torch.tensor([0.0, 1, 4, 15])
    weight = torch.nn.Parameter(torch.full((2000, 4), 0.25))
    group = {"params": [weight], "manifold": Simplex(4)}
    optimizer = manopt.optim.RiemannianLangevin([group], 0.01, 1 / 20, measure="entries")
    for _ in range(700):
        shares = torch.distributions.Multinomial(10, counts).sample((2000,)) / 10
        weight.grad = -(shares + (alpha - 1) / 20) / weight.detach()
        optimizer.step()
    check_dirichlet(weight.detach(), alpha + counts)


@pytest.mark.parametrize("M", [Simplex(3), DoublyStochastic(3), BURES], ids=repr)
def test_at_the_rate_zero_a_point_stays_and_has_a_derivative(M):
    x = M.random_point(4, dtype=F64).requires_grad_()
    rate = torch.zeros((), dtype=F64)
    y, _ = Langevin(M, measure="volume").step(rate, x, x.sin(), differentiable=True)
    close(y.detach(), x.detach())
    assert torch.autograd.grad(y.square().sum(), x)[0].isfinite().all()


def first_entries(alpha, x):
    """After three steps towards Dirichlet(α, 1, 1)."""
    power = torch.nn.functional.pad(1 - alpha[None], (0, 2))
    stepper = Langevin(Simplex(3), seed=1, measure="entries")
    return stepper.many_steps(0.001, 3, lambda x: power / x, x, differentiable=True)[0][:, 0]


def test_a_derivative_through_the_bessel_step_is_refused_and_any_other_is_right():
    alpha = torch.tensor(0.2, dtype=F64, requires_grad=True)
    x = torch.tensor([[0.3, 0.3, 0.4], [1e-4, 0.5, 0.4999]], dtype=F64)
    with pytest.raises(NotImplementedError, match="Bessel process"):
        first_entries(alpha, x).sum().backward()
    with pytest.raises(NotImplementedError, match="Bessel process"):
        torch.func.jacfwd(first_entries)(alpha.detach(), x)
    assert torch.autograd.gradcheck(lambda a: first_entries(a, x)[0], [alpha])
    assert torch.autograd.gradcheck(
        lambda a: first_entries(a, x[:1]), [alpha], check_forward_ad=True
    )


@pytest.mark.parametrize(
    ("M", "gradient"),
    [(DoublyStochastic(4), lambda x: 0.8 / x), (BURES, wishart_gradient(1.4))],
    ids=["doubly stochastic", "bures"],
)
def test_a_density_that_is_too_singular_is_an_error(M, gradient):
    x = M.random_point(200, dtype=F64)
    with pytest.raises(manopt.NonFiniteError, match="too singular at the boundary"):
        Langevin(M, measure="entries").many_steps(0.01, 200, gradient, x)
    weight = torch.nn.Parameter(x)
    group = {"params": [weight], "manifold": M}
    optimizer = manopt.optim.RiemannianLangevin([group], 0.01, measure="entries")

    def train():
        for _ in range(200):
            weight.grad = gradient(weight.detach())
            optimizer.step()

    with pytest.raises(manopt.NonFiniteError, match="too singular at the boundary"):
        train()


@slow
@pytest.mark.parametrize(("M", "freedom"), [(BURES, 2), (BURES, 3), (SPD(2), 1.6)], ids=repr)
def test_a_wishart_law_near_the_boundary_from_noisy_gradients(M, freedom):
    def gradient(x):
        return wishart_gradient(freedom)(x) + 0.3 * torch.randn_like(x)

    x = torch.from_numpy(stats.wishart(freedom, [1, 1]).rvs(1000, random_state=0))
    x, _ = Langevin(M, measure="entries").many_steps(0.01, 300, gradient, x)
    assert x.diagonal(0, -2, -1).mean() == pytest.approx(freedom, rel=0.1)
