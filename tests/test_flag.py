"""Nested subspaces, against the eigenvectors of a covariance."""

import numpy as np
import pytest
import torch
from support import F64, close

import manopt
from manopt import Flag

slow = pytest.mark.slow


def projectors(manifold, x):
    return torch.stack([x[..., :k] @ x[..., :k].mH for k in manifold.signature])


def pca(manifold, dtype=F64, device=None):
    """The variance that the subspaces leave out, less a constant, and the flag that is best."""
    basis = torch.linalg.qr(torch.randn(manifold.n, manifold.n, dtype=dtype, device=device)).Q
    covariance = basis * torch.arange(manifold.n, device=device) @ basis.mH
    best = torch.linalg.eigh(covariance).eigenvectors.flip(-1)

    def cost(x):
        return -(projectors(manifold, x).conj() * covariance).real.sum()

    return cost, projectors(manifold, best)


def turned_within_blocks(manifold, x):
    sizes = np.diff((0, *manifold.signature))
    return x @ torch.block_diag(*(manopt.Orthogonal(k).random_point(dtype=F64) for k in sizes))


def test_components_come_in_order_and_in_groups(device):
    manifold = Flag(7, (1, 2, 4))
    cost, best = pca(manifold, device=device)
    result = manopt.minimize(cost, manifold, dtype=F64, device=device)
    assert result.success
    close(projectors(manifold, result.x), best, 1e-6)


@slow
@pytest.mark.parametrize("method", ["cg", "trust-regions"])
@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("signature", [(2,), (1, 2, 3), (2, 3, 6)])
def test_pca_agrees_with_eigh(signature, field, method):
    manifold = Flag(6, signature, field=field)
    cost, best = pca(manifold, torch.complex128 if field == "complex" else F64)
    result = manopt.minimize(cost, manifold, dtype=F64, method=method)
    assert result.success
    close(projectors(manifold, result.x), best, 1e-6)


def test_the_hessian_at_the_principal_flag_has_the_gaps_of_the_spectrum():
    manifold, values = Flag(4, (1, 3)), torch.tensor([7.0, 4, 3, 1], dtype=F64)
    x, weights = torch.eye(4, 3, dtype=F64), torch.tensor([2.0, 1, 1], dtype=F64)
    v = manifold.to_tangent(x, torch.eye(12, dtype=F64).view(12, 4, 3))
    hessian = manifold.riemannian_hessian(x, *(-values[:, None] * a * weights for a in (x, v)), v)
    # A turn in the plane (i, j) has (λᵢ − λⱼ)(wᵢ − wⱼ), halved if it moves two columns.
    expected = torch.tensor([0] * 7 + [3 / 2, 2, 4 / 2, 3, 12], dtype=F64)
    close(torch.linalg.eigvalsh(hessian.flatten(1)), expected)


@pytest.mark.parametrize("retraction", ["polar", "qr", "cayley"])
def test_steps_do_not_depend_on_the_bases(retraction):
    manifold = Flag(6, (2, 5), retraction=retraction)
    grad, x = manopt.gradient(pca(manifold)[0]), manifold.random_point(dtype=F64)
    y = turned_within_blocks(manifold, x)
    assert manifold._toward(x, y).abs().max() < 1e-14
    # A Q factor also turns within the blocks, which momentum follows only to first order.
    stepper = (manopt.GradientDescent if retraction == "qr" else manopt.Adam)(manifold)
    ends = [stepper.many_steps(0.2, 3, grad, start)[0] for start in (x, y)]
    close(*(projectors(manifold, end) for end in ends))


def test_one_subspace_is_the_grassmannian():
    manifold, grassmann = Flag(5, (2,)), manopt.Grassmann(5, 2)
    x, a = manifold.random_point(2, dtype=F64)
    v = manifold.to_tangent(x, a)
    assert manifold.dim == grassmann.dim
    close(v, grassmann.to_tangent(x, a))
    close(grassmann.log(x, manifold.exp(x, v / 2)), v / 2)


def test_any_sequence_is_a_signature():
    forms = [[1, 2], range(1, 3), np.array([1, 2]), torch.tensor([1, 2])]
    assert {repr(Flag(4, form)) for form in forms} == {"Flag(4, (1, 2))"}


@pytest.mark.parametrize(
    ("signature", "error", "message"),
    [
        ((2, 2, 1), ValueError, r"must increase.*pass \(2, 4, 5\)"),
        ((1, 6), ValueError, "must end at n or below"),
        ((0, 2), ValueError, "at least 1"),
        ((), ValueError, "at least one"),
        (3, TypeError, "must be a sequence"),
        ({1, 2}, TypeError, "must be a sequence"),
        ((1, 2.5), TypeError, "must be an integer"),
    ],
)
def test_anything_else_is_refused(signature, error, message):
    with pytest.raises(error, match=message):
        Flag(5, signature)
