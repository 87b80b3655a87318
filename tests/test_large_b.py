"""A sparse matrix or a linear operator as `B` of Stiefel and Grassmann."""

import copy
import json
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from support import BAND, F64, close, same
from test_conformance import arguments

import manopt
from manopt import Grassmann, Stiefel

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

TWISTED = BAND + 0.1j * (BAND.triu() - BAND.tril())
FORMS = {
    "csr_matrix": lambda b: sp.csr_matrix(b.numpy()),
    "coo_array": lambda b: sp.coo_array(b.numpy()),
    "dia_array": lambda b: sp.dia_array(b.numpy()),
    "torch coo": torch.Tensor.to_sparse,
    "torch csr": torch.Tensor.to_sparse_csr,
    "operator": lambda b: aslinearoperator(b.numpy()),
}
every_kind = pytest.mark.parametrize("form", ["csr_matrix", "operator"])


def tridiagonal(n, middle, side):
    return sp.diags([side, middle, side], [-1, 0, 1], (n, n), format="csr", dtype=float)


def results(m, x, y, u, v):
    found = [m.project(x + y / 3), m.to_tangent(x, y), m.retract(x, v), m.transport(x, y, v)]
    found += [m.inner(x, u, v), m.norm(x, v), m.exp(x, v), m.log(x, y), m.dist(x, y)]
    found += [m.riemannian_gradient(x, y), m.riemannian_hessian(x, y, u, v)]
    if isinstance(m, Grassmann) or m.n == m.p:
        found.append(m.parallel_transport(x, y, u))
    return found


@every_kind
@pytest.mark.parametrize(
    ("kind", "p", "b", "options"),
    [
        (Stiefel, 2, BAND, {}),
        (Stiefel, 3, BAND, {"retraction": "qr"}),
        (Stiefel, 5, BAND, {}),
        (Stiefel, 2, BAND, {"metric": "canonical", "retraction": "cayley"}),
        (Stiefel, 2, BAND, {"field": "complex"}),
        (Stiefel, 2, TWISTED, {"field": "complex", "metric": "canonical"}),
        (Grassmann, 2, BAND, {}),
        (Grassmann, 2, TWISTED, {"field": "complex"}),
    ],
)
def test_every_operation_agrees_with_a_dense_b(kind, p, b, options, form):
    dense, large = kind(5, p, B=b, **options), kind(5, p, B=FORMS[form](b), **options)
    batch = arguments(dense, 3)
    close(results(large, *batch), results(dense, *batch), 1e-10)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_steps_of_a_dense_b(form, dtype, either_path):
    dense, large = Stiefel(5, 2, B=BAND), Stiefel(5, 2, B=FORMS[form](BAND))
    x = dense.random_point(3, dtype=dtype)
    ends = [manopt.Adam(m).many_steps(0.05, 5, torch.sin, x)[0] for m in (large, dense)]
    close(*ends, 100 * torch.finfo(dtype).eps)


@every_kind
@pytest.mark.slow
def test_a_generalized_eigenproblem_with_100_000_unknowns(form):
    # With A = B − BZWZᵀB and ZᵀBZ = I, the pencil's least eigenvalues are 1 − W, on the span of Z.
    n = 100_000
    b = tridiagonal(n, 4, 1)
    z = np.random.default_rng(0).normal(size=(n, 2))
    z = z @ np.linalg.inv(np.linalg.cholesky(z.T @ (b @ z))).T
    bz, w = torch.from_numpy(b @ z), torch.tensor([3.0, 2], dtype=F64)
    manifold = Grassmann(n, 2, B=aslinearoperator(b) if form == "operator" else b)
    start = manifold.project(torch.from_numpy(z) + manifold.random_point(dtype=F64))
    x = manopt.minimize(lambda x: -(w @ (bz.T @ x).square()).sum(), manifold, start, tol=1e-7).x
    np.testing.assert_allclose(x.numpy().T @ (b @ x.numpy()), np.eye(2), atol=1e-12)
    close(x @ (x.T @ bz), torch.from_numpy(z), 1e-7)


def test_a_matrix_whose_factors_would_fill_in_is_not_factorised(monkeypatch):
    monkeypatch.delattr("scipy.sparse.linalg.splu")
    line = tridiagonal(32, 4, 1)
    b = sp.kron(sp.kron(line, line), line, "csr")
    manifold = Grassmann(32**3, 1, B=b)
    x = manifold.random_point(dtype=F64)
    v = manifold.random_tangent(x)
    close(manifold.riemannian_gradient(x, torch.from_numpy(b @ v.numpy())), v)


def test_an_ill_conditioned_matrix_keeps_its_points(dtype):
    b = tridiagonal(20_000, 2, -1)  # Its condition number is 1.6e8.
    manifold = Stiefel(20_000, 2, B=b)
    smooth = torch.linspace(0, torch.pi, 20_000).unsqueeze(-1).mul(torch.tensor([1, 2])).sin()
    x = manifold.project(smooth.to(dtype))
    assert manifold.contains(x)
    assert not manifold.contains(1.01 * x)
    x = x.double().numpy()
    np.testing.assert_allclose(x.T @ (b @ x), np.eye(2), atol=torch.finfo(dtype).eps ** 0.5)


@every_kind
@pytest.mark.parametrize(
    ("b", "error", "cause"),
    [
        (BAND[:4, :4], ValueError, r"shape \(5, 5\), got \(4, 4\)"),
        (BAND[:, :4], ValueError, r"shape \(5, 5\), got \(5, 4\)"),
        (BAND.triu(), ValueError, "symmetric"),
        (-BAND, ValueError, "positive definite"),
        (0 * BAND, ValueError, "positive definite"),
        (torch.tensor(tridiagonal(5, 1, 1).toarray()), ValueError, "positive definite"),
        (5 * torch.eye(5, dtype=F64) - 1, ValueError, "positive definite"),
        (BAND / BAND, ValueError, "finite"),
        (TWISTED, TypeError, "field='complex'"),
    ],
)
def test_a_bad_b_is_refused(b, error, cause, form):
    with pytest.raises(error, match=cause):
        Stiefel(5, 2, B=FORMS[form](b))


@pytest.mark.parametrize(
    "diagonal", [np.r_[0, np.ones(99_999)], np.logspace(0, 12, 500)], ids=["singular", "1e12"]
)
def test_an_operator_that_iterations_cannot_invert_is_refused(diagonal):
    with pytest.raises(ValueError, match="singular or too ill-conditioned"):
        Stiefel(len(diagonal), 2, B=aslinearoperator(sp.diags(diagonal)))


def test_a_sparse_tensor_must_be_constant_and_wholly_sparse():
    with pytest.raises(ValueError, match="requires grad"):
        Stiefel(5, 2, B=BAND.to_sparse().requires_grad_())
    with pytest.raises(TypeError, match="hybrid"):
        Stiefel(5, 2, B=BAND.to_sparse(1))


def test_a_sparse_b_is_a_copy_that_compares_by_its_entries():
    b = tridiagonal(5, 4, 1)
    manifold, entries = Stiefel(5, 2, B=b), torch.tensor(b.toarray())
    b.data *= 2
    assert manifold == Stiefel(5, 2, B=entries.long().to_sparse()) != Stiefel(5, 2, B=b)
    assert Grassmann(5, 2, B=manifold.B) == Grassmann(5, 2, B=b / 2)
    x = manifold.random_point(dtype=F64)
    close(x.T @ entries @ x, torch.eye(2, dtype=F64))


def test_a_sparse_b_is_stored_by_its_entries(tmp_path):
    stepper = manopt.Momentum(Grassmann(5, 2, B=TWISTED.to_sparse(), field="complex"))
    assert len(json.loads(json.dumps(stepper.manifold.to_config()))["B"]["real"]) == 13
    x, state = stepper.many_steps(0.1, 2, torch.sin, stepper.manifold.random_point(dtype=F64))
    manopt.save(tmp_path / "run.pt", stepper, x, state)
    for again in (manopt.load(tmp_path / "run.pt")[0], pickle.loads(pickle.dumps(stepper))):
        assert again == stepper
        same(again.step(0.1, x, x.sin(), state), stepper.step(0.1, x, x.sin(), state))


def test_an_operator_pickles_if_its_code_does_but_has_no_config():
    manifold = Stiefel(5, 2, B=FORMS["operator"](BAND))
    a = torch.randn(5, 2, dtype=F64)
    same(pickle.loads(pickle.dumps(manifold)).project(a), manifold.project(a))
    with pytest.raises(TypeError, match="LinearOperator.*cannot be written to a config"):
        manifold.to_config()
    local = Stiefel(5, 2, B=LinearOperator((5, 5), lambda v: np.arange(1, 6) * v))
    close(local.project(a), Stiefel(5, 2, B=np.diag(np.arange(1, 6))).project(a))
    assert copy.deepcopy(local) == local
    with pytest.raises(TypeError, match="LinearOperator that cannot be pickled"):
        pickle.dumps(local)


def test_a_step_compiles_into_one_graph(compiler):
    stepper = manopt.Momentum(Stiefel(5, 2, B=BAND.to_sparse()))
    x, state = stepper.many_steps(0.1, 1, torch.sin, stepper.manifold.random_point(dtype=F64))
    step = torch.compile(stepper.step, backend="aot_eager", fullgraph=True)
    close(step(0.1, x, x.sin(), state), stepper.step(0.1, x, x.sin(), state))
