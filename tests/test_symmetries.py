"""A cost with a set of equivalent minima succeeds, and a gentle curvature is no such symmetry."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support import F64
from torch.nn.functional import cross_entropy, normalize, one_hot

from manopt import Euclidean, Stiefel, least_squares, minimize


def error_bound(result):
    return 10 * float(result.error) + 10 * torch.finfo(result.x.dtype).eps


@pytest.mark.parametrize("power", [1, 2])
def test_a_cosine_is_maximised_along_the_whole_ray(power, dtype):
    for seed in range(12):
        torch.manual_seed(seed)
        u, start = 3 * torch.randn(6, dtype=dtype), torch.randn(6, dtype=dtype)
        result = minimize(lambda x, u=u: -((x @ u / x.norm()) ** power), Euclidean(6), start)
        assert result.success, seed
        x, u = result.x.to(F64), u.to(F64)
        assert (x - u * (x @ u) / (u @ u)).norm() < error_bound(result) + 1e-6 * x.norm()


def test_softmax_regression_does_not_wander_along_its_offsets():
    for seed in range(12):
        torch.manual_seed(seed)
        a, y, start = torch.randn(100, 4), torch.randint(3, (100,)), torch.randn(4, 3)
        result = minimize(lambda w, a=a, y=y: cross_entropy(a @ w, y), Euclidean(4, 3), start)
        assert result.success, seed
        assert (result.x - start).mean(1).abs().max() < 1, seed
        w = result.x.to(F64).requires_grad_()
        assert torch.autograd.grad(cross_entropy(a.to(F64) @ w, y), w)[0].norm() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("roundings", [15, 40, 150])
def test_a_gap_of_few_roundings_is_not_taken_for_the_rotations_of_a_frame(roundings, dtype):
    gap, successes = roundings * torch.finfo(dtype).eps, 0
    values = torch.tensor([1, 1.3 * gap, 0.2 * gap, 0.1 * gap, 0], dtype=F64)
    for seed in range(4):
        torch.manual_seed(seed)
        q = torch.linalg.qr(torch.randn(5, 5, dtype=F64)).Q
        c = (q * values @ q.T).to(dtype)
        start = Stiefel(5, 2).random_point(dtype=dtype)
        result = minimize(lambda x, c=c: -(x * (c @ x)).sum(), Stiefel(5, 2), start)
        # Rounding the matrix turns the answer by about one rounding over the gap.
        sine = torch.linalg.matrix_norm(q[:, 2:].T @ result.x.to(F64), 2)
        assert not result.success or (sine < 0.3 / roundings + 10 * result.error), seed
        assert not result.success or result.error > 0.01 / roundings, seed
        successes += bool(result.success)
    assert successes or dtype == F64 or roundings < 100


def squares(a, y):
    return lambda w: (a @ w - y).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 100])
def test_regression_on_a_constant_and_every_level_of_a_factor(unit, dtype):
    for seed in range(6):
        torch.manual_seed(seed)
        x = torch.randn(900, 3) * 10 ** torch.randn(3).clamp(-1, 1) + 3 * torch.randn(3)
        a = torch.cat([x, one_hot(torch.arange(900) % 3), torch.ones(900, 1)], 1).to(dtype)
        y = unit * (a @ torch.randn(7, dtype=dtype) + torch.randn(900, dtype=dtype))
        result = minimize(squares(a, y), Euclidean(7), torch.zeros(7, dtype=dtype))
        assert result.success, seed
        slopes = torch.linalg.lstsq(a[:, :-1].to(F64), y.to(F64)).solution[:3]
        assert (result.x[:3] - slopes).norm() < error_bound(result) + 1e-6 * unit, seed


@pytest.mark.slow
def test_a_parabola_in_the_year_has_a_least_curvature_that_float32_can_show():
    for seed in range(8):
        torch.manual_seed(seed)
        year = 1990 + 30 * torch.rand(200)
        a, y = year[:, None] ** torch.arange(3), (year - 2000) ** 2 / 50 + torch.randn(200)
        result = minimize(squares(a, y), Euclidean(3), torch.zeros(3))
        a, y = a.to(F64), y.to(F64)
        best = torch.linalg.lstsq(a / a[0], y, driver="gels").solution / a[0]
        assert (result.x - best).norm() < 10 * result.error, seed
        assert squares(a, y)(result.x.to(F64)) < 1.001 * squares(a, y)(best), seed


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["equality", "inequality"])
def test_four_charges_form_a_tetrahedron_in_any_orientation(kind, dtype):
    def energy(x):
        i, j = torch.triu_indices(4, 4, 1)
        return (x[i] - x[j]).norm(dim=1).reciprocal().sum()

    for seed in range(4):
        torch.manual_seed(seed)
        limit = {kind: lambda x: x.square().sum(1) - 1}
        result = minimize(energy, Euclidean(4, 3), torch.randn(4, 3, dtype=dtype), **limit)
        assert result.success, seed
        assert (torch.pdist(result.x.to(F64)) - (8 / 3) ** 0.5).norm() < 2 * error_bound(result)


def test_multipliers_that_turn_with_the_frame(dtype):
    c = torch.tensor([9.0, 7, 3, 2, 1], dtype=dtype)[:, None]
    for seed in range(4):
        torch.manual_seed(seed)
        result = minimize(
            *(lambda x: -(c * x * x).sum(), Euclidean(5, 2), torch.randn(5, 2, dtype=dtype)),
            equality=lambda x: x.T @ x - torch.eye(2, dtype=dtype),
        )
        assert result.success, seed
        assert result.x[2:].norm() < error_bound(result), seed


def test_the_noise_in_a_hundred_flat_directions_is_no_slope():
    a = torch.randn(100, 10) @ torch.randn(10, 80) + 0.3 * torch.randn(100, 80)
    start = 0.1 * torch.randn(180, 10)
    result = minimize(lambda x: (x[:100] @ x[100:].T - a).square().sum(), Euclidean(180, 10), start)
    assert result.success
    assert result.iterations < 100
    u, s, vh = torch.linalg.svd(a.to(F64))
    assert (result.x[:100] @ result.x[100:].T - u[:, :10] * s[:10] @ vh[:10]).abs().max() < 1e-3


@pytest.mark.slow
def test_a_fit_that_falls_into_the_singularity_of_gram_and_schmidt_does_not_succeed(dtype):
    def frame(x):
        first = normalize(x[:3], dim=0)
        second = normalize(x[3:] - (first @ x[3:]) * first, dim=0, eps=0)
        return torch.stack([first, second, torch.linalg.cross(first, second)])

    ends = []
    for seed in (26, 33, 65, 77, 78, 89):
        rng = np.random.default_rng(seed)
        p = rng.normal(size=(30, 3))
        y = Rotation.from_quat(rng.normal(size=4)).apply(p) + 0.05 * rng.normal(size=(30, 3))
        best = Rotation.align_vectors(y, p)[0].as_matrix().T
        p, y, start = (torch.tensor(a, dtype=dtype) for a in (p, y, [1, 0, 0, 0, 1, 0]))
        result = least_squares(
            lambda x, p=p, y=y: (p @ frame(x) - y).flatten(), Euclidean(6), start
        )
        # The frame turns by a move over the distance between the two vectors' directions.
        apart = torch.linalg.svdvals(result.x.to(F64).view(2, 3))[1]
        bound = 1e-5 + float(10 * result.error / apart if result.success else 1e-3)
        ends.append((bool(result.success), np.abs(frame(result.x).numpy() - best).max() < bound))
    assert (True, False) not in ends
    assert (False, False) in ends


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 7, 9])
@pytest.mark.parametrize(
    "options", [{}, {"equality": lambda w: w[1, 1] - w[1, 2]}], ids=["free", "tied"]
)
def test_the_offsets_of_a_softmax_do_not_hide_a_separable_class(seed, options):
    torch.manual_seed(seed)
    a = torch.randn(400, 4, dtype=F64)
    y = torch.multinomial((0.35 * a @ torch.randn(4, 4, dtype=F64)).softmax(1), 1)[:, 0]
    a[:, 0] = (a[:, 0].abs() + 0.5) * torch.where(y == 0, 1, -1)
    a = torch.cat([a, torch.ones(400, 1)], 1).float()
    start = torch.zeros(5, 4)
    result = minimize(lambda w: cross_entropy(a @ w, y), Euclidean(5, 4), start, **options)
    assert not result.success


def test_a_parabola_in_the_year_beside_every_level_of_a_factor():
    year, level = 2000 + 20 * torch.rand(200, dtype=F64), torch.arange(200) % 4
    a = torch.cat([one_hot(level), year[:, None] ** torch.arange(3)], 1)
    y = 0.02 * (year - 2010) ** 2 + level + torch.randn(200, dtype=F64)
    result = minimize(squares(a, y), Euclidean(7), torch.zeros(7, dtype=F64))
    assert result.success
    centred = torch.cat([one_hot(level), (year[:, None] - 2010) ** torch.arange(1, 3)], 1)
    assert abs(result.x[-1] / torch.linalg.lstsq(centred, y).solution[-1] - 1) < 1e-6
