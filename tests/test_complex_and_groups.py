"""Complex manifolds, products of spheres and group operations, against outside answers."""

import math

import numpy as np
import pymanopt
import pytest
import scipy.linalg
import torch
from support import F64, close, every_built_in_stepper, over, rounding

import manopt
from manopt import (
    ComplexCircle,
    Grassmann,
    Oblique,
    Orthogonal,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Unitary,
)

C128 = torch.complex128


def hermitian(n, dtype=C128):
    q = Unitary(n).random_point(dtype=dtype)
    return q * torch.arange(1.0, n + 1) @ q.mH


@over([Stiefel(6, 2, field="complex"), Grassmann(6, 2, field="complex")])
@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
@pytest.mark.parametrize("kind", [torch.complex64, C128])
def test_hermitian_pca_agrees_with_eigh(manifold, method, kind):
    a = hermitian(6, kind)
    x = manopt.minimize(lambda x: -(x.mH @ a @ x).trace().real, manifold, method=method).x
    top = torch.linalg.eigh(a).eigenvectors[:, -2:]
    close(x @ x.mH, top @ top.mH, 1e-8 if kind == C128 else 1e-4)


@every_built_in_stepper
def test_hermitian_pca_by_steps_and_through_a_checkpoint(make, either_path, tmp_path):
    a, stepper = hermitian(5), make(Stiefel(5, 2, field="complex"))
    start, rates = stepper.manifold.random_point(dtype=C128), manopt.schedules.cosine(0.1, 400)
    manopt.save(
        tmp_path / "run.pt", stepper, *stepper.many_steps(rates, 100, lambda x: -a @ x, start)
    )
    loaded, *half = manopt.load(tmp_path / "run.pt")
    x, _ = loaded.many_steps(rates, 300, lambda x: -a @ x, *half, first_step=100)
    assert (x.mH @ a @ x).trace().real.item() == pytest.approx(9, rel=1e-6)


def test_gradients_through_unitary_procrustes():
    a = torch.randn(3, 3, dtype=C128, requires_grad=True)
    q = manopt.minimize(lambda q: -(q.conj() * a).real.sum(), Unitary(3), differentiable=True).x
    u, _, vh = torch.linalg.svd(a)
    close(*(torch.autograd.grad(z[0, 1].imag, a) for z in (q, u @ vh)), 1e-9)


def test_unitary_exp_and_log_agree_with_scipy():
    group = Unitary(4)
    x, y = group.random_point(2, dtype=C128)
    log = scipy.linalg.logm((x.mH @ y).numpy())
    close(group.log(x, y), x @ torch.from_numpy(log))
    close(
        group.exp(x, x @ torch.from_numpy(log / 3)),
        x @ torch.from_numpy(scipy.linalg.expm(log / 3)),
    )


@over([Unitary(3), ComplexCircle(3), Sphere(2, field="complex"), Oblique(3, 2)])
@pytest.mark.parametrize("short", [0, 1e-9, 1e-3])
def test_log_at_and_near_the_opposite_point(manifold, short, dtype):
    x = manifold.random_point(10, dtype=dtype)
    y = manifold.exp(-x, short * manifold.random_tangent(x))
    v = manifold.log(x, y)
    assert manifold.is_tangent(x, v).all()
    close(manifold.exp(x, v), y, rounding(dtype))
    expected = math.pi * x.flatten(1).norm(dim=1)
    close(manifold.norm(x, v), expected, short + rounding(dtype))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Oblique(4, 3), pymanopt.manifolds.Oblique(4, 3)),
        (ComplexCircle(4), pymanopt.manifolds.ComplexCircle(4)),
    ],
)
def test_products_of_spheres_agree_with_pymanopt(ours, theirs):
    x, y = ours.random_point(2, dtype=F64)
    v = ours.random_tangent(x)
    for name, second in [("to_tangent", y), ("retract", v), ("exp", v), ("log", y), ("dist", y)]:
        if name == "exp" and isinstance(
            ours, ComplexCircle
        ):  # pymanopt's drops the imaginary part.
            close(ours.exp(x, v), x * (v / x).exp())
            continue
        other = {"to_tangent": "projection", "retract": "retraction"}.get(name, name)
        expected = getattr(theirs, other)(x.numpy(), second.numpy())
        close(getattr(ours, name)(x, second), torch.as_tensor(expected), 1e-10)


def test_small_angles_between_phases_keep_their_digits():
    x, y = torch.polar(torch.ones(2, 1), torch.tensor([[1.0], [1.0001]]))
    exact = (y.to(C128) / x.to(C128)).angle().item()
    assert ComplexCircle(1).dist(x, y).item() == pytest.approx(exact, rel=1e-5)


@over([Orthogonal(3), SpecialOrthogonal(4), Unitary(3)])
def test_group_operations(manifold, dtype, device):
    x, y = manifold.random_point(2, 5, dtype=dtype, device=device)
    identity = manifold.identity(5, dtype=dtype, device=device)
    close(manifold.compose(x, y), x @ y, rounding(dtype))
    close(manifold.inverse(x), torch.linalg.inv(x), rounding(dtype))
    close(manifold.compose(x, manifold.inverse(x)), identity, rounding(dtype))
    for _ in range(2000):
        y = manifold.compose(y, x)
    close(y.mH @ y, identity, rounding(dtype) / 10)


def test_complex_input():
    sphere = Sphere(2, field="complex")
    close(sphere.project([3j, 4]), torch.tensor([0.6j, 0.8], dtype=C128))
    assert sphere.project(np.ones(2, np.float32)).dtype == torch.complex64
    with pytest.raises(TypeError, match="a must have a complex dtype, got torch.float32"):
        sphere.project(torch.ones(2))
    with pytest.raises(TypeError, match="real numbers"):
        Sphere(2).project([3j, 4])
    with pytest.raises(ValueError, match="field must be one of"):
        Stiefel(3, 2, field="quaternion")


def test_compiling_complex_steps_warns_and_runs_them_eagerly():
    stepper = manopt.Adam(Unitary(2), second_moment="element")
    x = stepper.manifold.random_point()
    with pytest.warns(UserWarning, match="no kernels for complex"):
        end, _ = stepper.many_steps(0.1, 1, torch.ones_like, x, compile=True)
    weight = torch.nn.Parameter(x.clone())
    weight.grad = torch.ones_like(x)
    group = {"params": [weight], "manifold": Unitary(2)}
    with pytest.warns(UserWarning, match="no kernels for complex"):
        manopt.optim.RiemannianAdam([group], 0.1, compile=True).step()
    close([end, weight.data], [stepper.step(0.1, x, weight.grad)[0]] * 2, 1e-6)
