"""Gradients in the matrix on `FixedRank`, and starts of too low a rank."""

import re

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import F64, close, rounding
from torch.nn.functional import pad

import manopt
from manopt import Elliptope, FixedRank, PSDFixedRank, Spectrahedron, minimize

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse .* tensor support is in beta", "ignore:Sparse invariant checks"
)

M = FixedRank(6, 5, 2)


def in_halves(g):
    """A sparse tensor that lists each entry twice."""
    half = (g / 2).to_sparse()
    return torch.sparse_coo_tensor(half.indices().repeat(1, 2), half.values().repeat(2), g.shape)


FORMS = {
    "tensor": lambda g: g,
    "array": torch.Tensor.numpy,
    "list": torch.Tensor.tolist,
    "torch coo": torch.Tensor.to_sparse,
    "torch csr": torch.Tensor.to_sparse_csr,
    "repeated entries": in_halves,
    "csr_matrix": lambda g: sp.csr_matrix(g.numpy()),
    "coo_array": lambda g: sp.coo_array(g.double().numpy()),
}


def holey(*shape, dtype=F64):
    return torch.randn(*shape, dtype=dtype) * (torch.rand(*shape) < 0.5)


def in_factors(g, x):
    return manopt.gradient(lambda x: (g * M.to_dense(x)).sum())(x)


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_in_the_matrix_gives_the_step_of_autograd(form, dtype):
    stepper, g = manopt.Momentum(M), holey(6, 5, dtype=dtype)
    x = M.from_dense(torch.randn(6, 5, dtype=dtype))
    close(
        stepper.step(0.1, x, FORMS[form](g)),
        stepper.step(0.1, x, in_factors(g, x)),
        rounding(dtype),
    )


@pytest.mark.parametrize("form", ["tensor", "torch coo"])
@pytest.mark.parametrize("dtype", [F64, torch.bfloat16])
def test_a_batch_of_matrices_in_a_product(form, dtype):
    stepper = manopt.GradientDescent(manopt.Product((M, manopt.Sphere(3))))
    x, g = stepper.manifold.random_point(2, 3, dtype=dtype), holey(2, 3, 6, 5, dtype=dtype)
    actual = stepper.many_steps(0.1, 2, lambda x: (FORMS[form](g), None), x)[0]
    expected = stepper.many_steps(0.1, 2, lambda x: (in_factors(g, x[0]), None), x)[0]
    close(actual, expected, 8 * torch.finfo(dtype).eps)


def test_a_sparse_gradient_without_entries_is_zero():
    x = M.random_point(dtype=F64)
    close(manopt.GradientDescent(M).step(0.1, x, sp.csr_array((6, 5)))[0], x)


@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_a_sparse_gradient_is_never_made_dense(library):
    n = 300_000  # Dense, it would take 720 GB.
    manifold = FixedRank(n, n, 2)
    x, places, values = manifold.random_point(dtype=F64), torch.randint(n, (2, 999)), holey(999)
    if library == "scipy":
        g = sp.coo_array((values.numpy(), places.numpy()), (n, n))
    else:
        g = torch.sparse_coo_tensor(places, values, (n, n))
    egrad = manopt.gradient(lambda x: values @ manifold.entries(x, *places))(x)
    stepper = manopt.GradientDescent(manifold)
    close(stepper.step(0.1, x, g), stepper.step(0.1, x, egrad))


def test_a_sparse_gradient_has_the_derivative_that_a_hessian_needs():
    n = 300_000
    manifold, places = FixedRank(n, n, 1), torch.randint(n, (2, 999))
    x = manifold.random_point(dtype=F64)

    def cost(x):
        return manifold.entries(x, *places).exp().sum()

    def grad(x):
        g = torch.sparse_coo_tensor(places, manifold.entries(x, *places).exp(), (n, n))
        return manifold._read_gradient(x, g)

    v = manifold.random_tangent(x)
    close(
        torch.autograd.functional.vjp(grad, x, v)[1], torch.autograd.functional.vhp(cost, x, v)[1]
    )


@pytest.mark.parametrize(
    ("g", "error", "cause"),
    [
        (sp.eye(5, 6), ValueError, r"matrix's shape \(6, 5\).*got \(5, 6\)"),
        (np.ones((5, 6)), ValueError, r"point's shape \(13, 2\), got \(5, 6\)"),
        (sp.eye(13, 2), ValueError, "dense with the point's shape"),
        (torch.eye(6, 5).to_sparse(), TypeError, "point's dtype"),
        (torch.eye(6, 5, dtype=F64).to_sparse(1), TypeError, "hybrid"),
        (1j * sp.eye(6, 5), TypeError, "real numbers"),
        (np.nan * sp.eye(6, 5), manopt.NonFiniteError, "gradient of x holds NaN"),
    ],
)
def test_a_bad_gradient_is_refused(g, error, cause):
    with pytest.raises(error, match=cause):
        manopt.Adam(M).step(0.1, M.random_point(dtype=F64), g)


@pytest.mark.parametrize("kind", [Elliptope, PSDFixedRank, Spectrahedron, FixedRank])
def test_a_start_of_lower_rank_is_told_a_cure_that_lets_the_rank_grow(kind, dtype):
    sizes = (5, 4) if kind is FixedRank else (4,)
    manifold, lower = kind(*sizes, 3), kind(*sizes, 2)
    target = manifold.to_dense(manifold.random_point(dtype=dtype))

    def cost(x, on=manifold):
        return (on.to_dense(x) - target).square().sum()

    # The best point of rank 2, which is a saddle among those of rank 3.
    best = minimize(lambda x: cost(x, lower), lower, dtype=dtype)
    x = pad(best.x, (0, 1))
    if kind is FixedRank:
        x = torch.cat([x[:7], torch.zeros_like(x[:1]), x[7:]])
    with pytest.raises(ValueError, match=r"has rank 2, not 3.*Use M.project\(x\)") as refusal:
        minimize(cost, manifold, x)
    if noise := re.search(r"x = (.*)\. Use", str(refusal.value)):
        x = eval(noise[1])
    assert minimize(cost, manifold, manifold.project(x)).cost < 1e-4 * best.cost


def test_steppers_and_optimizers_name_the_rank_of_the_point_that_is_short_of_it():
    manifold = Elliptope(4, 3)
    x = torch.stack([manifold.random_point(), pad(torch.ones(4, 1), (0, 2))])
    with pytest.raises(ValueError, match="has rank 1, not 3"):
        manopt.Adam(manifold).step(0.1, x, x)
    layer = torch.nn.Linear(3, 4)
    manopt.nn.constrain(layer, "weight", manifold)
    layer.weight.data.copy_(x[1])
    layer.weight.sum().backward()
    with pytest.raises(ValueError, match="has rank 1, not 3"):
        manopt.optim.RiemannianAdam(layer).step()
    with pytest.raises(ValueError, match="distance from the manifold is 2"):
        manopt.Adam(manifold).step(0.1, 2 * x[0], x[0])


factors = pytest.mark.parametrize(
    "manifold",
    [Elliptope(4, 2), Spectrahedron(4, 2), PSDFixedRank(4, 2), PSDFixedRank(4, 2, field="complex")],
    ids=repr,
)


@factors
@pytest.mark.parametrize("runner", ["stepper", "optimizer", "solve"])
def test_a_start_with_dependent_columns_reaches_an_optimum_of_full_rank(manifold, runner):
    best = torch.tensor([[1, 0], [1, 0], [0.6, 0.8], [0.6, -0.8]], dtype=F64)
    x = torch.ones_like(manifold.random_point(dtype=F64))
    best, x = (manifold._total("project", a.to(x.dtype)) for a in (best, x))
    target, rate = best @ best.mH, 0.4 if isinstance(manifold, Spectrahedron) else 0.05

    def cost(y):
        return (y @ y.mH - target).abs().square().sum()

    if runner == "stepper":
        x, _ = manopt.GradientDescent(manifold).many_steps(rate, 140, manopt.gradient(cost), x)
    elif runner == "solve":
        x = minimize(cost, manifold, x).x
    else:
        optimizer = manopt.optim.RiemannianSGD(
            [{"params": [x.requires_grad_()], "manifold": manifold}], rate
        )
        for _ in range(140):
            optimizer.zero_grad()
            cost(x).backward()
            optimizer.step()
    assert cost(x) < 1e-4


@factors
def test_a_point_of_lower_rank_is_kept_up_to_rounding_and_others_exactly(manifold, dtype):
    x = manifold.random_point(2, dtype=dtype)
    x[0] = manifold._total("project", x[0, :, :1] * torch.tensor([0.6, 0.8], dtype=dtype))
    stepper, eps = manopt.GradientDescent(manifold), torch.finfo(dtype).eps
    y, state = stepper.many_steps(0.1, 0, torch.zeros_like, x)
    close(y @ y.mH, x @ x.mH, 30 * eps)
    values = torch.linalg.svdvals(y[0])
    assert (values[1] / values[0]).item() == pytest.approx(eps**0.5, rel=0.01)
    assert torch.equal(y[1], x[1])
    assert torch.equal(stepper.many_steps(0.1, 0, torch.zeros_like, x.clone(), state)[0], x)


def test_projecting_onto_the_tangent_space_lengthens_nothing_near_a_lower_rank():
    M, count = manopt.PSDFixedRank(6, 3), 5000
    y = torch.randn(count, 6, 1, dtype=F64) @ torch.randn(count, 1, 3, dtype=F64)
    y = y + 10 ** (-8 - 8 * torch.rand(count, 1, 1, dtype=F64)) * torch.randn_like(y)
    a = torch.randn_like(y)
    assert (M.to_tangent(y, a).norm(dim=(1, 2)) <= 1.5 * a.norm(dim=(1, 2))).all()
