"""The ways around the limits of CUDA's factorisations, on a GPU."""

from unittest import mock

import pytest
import torch
from support import F64, close, doubled, rounding, same

import manopt
from manopt.manifolds._linalg import factorisations
from manopt.manifolds._linalg.polar import q_factor

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]

MANY = 70_000  # Past the limit of cuSOLVER's eigensolver, and of the second axis of a grid.


def test_spectra_of_a_large_batch(dtype):
    a = torch.randn(MANY, 3, 3, dtype=dtype)
    a = (a + a.mT) / 2
    expected, allowed = torch.linalg.eigvalsh(a), 10 * rounding(dtype)
    values, vectors = factorisations.eigh(a.cuda())
    close(values.cpu(), expected, allowed)
    close(((vectors * values.unsqueeze(-2)) @ vectors.mT).cpu(), a, allowed)
    u, values, vh = factorisations.svd(a.cuda())
    close(((u * values.unsqueeze(-2)) @ vh).cpu(), a, allowed)
    falling = expected.abs().sort(descending=True).values
    close(factorisations.svdvals(a.cuda()).cpu(), falling, allowed)


@pytest.mark.parametrize("metric", ["affine-invariant", "log-euclidean"])
def test_distances_of_a_large_batch(metric):
    manifold = manopt.SPD(3, metric=metric)
    x, y = manifold.random_point(2, MANY, dtype=F64)
    close(manifold.dist(x.cuda(), y.cuda()).cpu(), manifold.dist(x, y), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, F64, torch.complex64], ids=str)
def test_the_q_of_a_batch_agrees_with_the_cpu_and_neither_loops_nor_waits(dtype):
    a, grad = torch.randn(2, MANY, 12, 3, dtype=dtype)
    a[0], a[1, :, 1] = 0, 0
    here, there = doubled(a).clone().requires_grad_(), a.cuda().requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(torch.linalg, "qr", side_effect=AssertionError("it loops")):
            q = q_factor(there)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = q_factor(here)
    close(doubled(q.cpu()), expected, rounding(dtype))
    q.backward(grad.cuda())
    expected.backward(doubled(grad))
    close(doubled(there.grad[2:].cpu()), here.grad[2:], 10 * rounding(dtype))


def test_the_q_of_ill_conditioned_matrices_is_orthonormal(dtype):
    u, _, vh = torch.linalg.svd(torch.randn(50, 9, 5, dtype=dtype), full_matrices=False)
    a = u * torch.finfo(dtype).eps ** torch.linspace(0, 1.5, 5) @ vh
    q = q_factor(a.cuda()).cpu()
    close(q.mT @ q, torch.eye(5, dtype=dtype).expand(50, 5, 5), rounding(dtype))
    close(q @ (q.mT @ a).triu(), a, rounding(dtype))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_seeded_draw_on_a_geoopt_manifold_leaves_the_global_generators_alone(where):
    manifold = manopt.from_geoopt(pytest.importorskip("geoopt").PoincareBall().to(where), 3)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    a, b, c = (
        manifold.random_point(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)
    )
    same((torch.get_rng_state(), torch.cuda.get_rng_state()), before)
    assert a.equal(b)
    assert not a.equal(c)
