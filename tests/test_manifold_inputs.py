"""What manifolds accept, and what they say about the rest."""

import numpy as np
import pytest
import torch
from support import F64, Cylinder, close, same

import manopt
from manopt import Euclidean, Grassmann, Product, Sphere, Stiefel

X = torch.tensor([0.6, 0.8, 0.0])
PAIR, NAMED = Product((Sphere(3), Sphere(3))), Product({"u": Sphere(3)})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Sphere(0), ValueError, "n must be at least 1, got 0"),
        (lambda: Sphere(2.5), TypeError, "n must be an integer, got 2.5"),
        (lambda: Euclidean((2, 3)), TypeError, "each size in shape must be an integer"),
        (lambda: Stiefel(2, 3), ValueError, "p must be at most n, got n=2 and p=3"),
        (lambda: Grassmann(4, 2, retraction="svd"), ValueError, "retraction must be one of"),
        (lambda: Product(()), ValueError, "at least one"),
        (lambda: Product(Sphere(3)), TypeError, "tuple or dict"),
        (lambda: Product((Sphere,)), TypeError, "must be a Manifold"),
        (lambda: Product({"a.b": Sphere(3)}), ValueError, "no dot"),
        (lambda: Sphere(4).project(X), ValueError, r"a must have shape \(..., 4\).*got \(3,\)"),
        (lambda: Cylinder().project(X[:2]), ValueError, r"a must have shape \(..., 3\)"),
        (lambda: Sphere(3).retract(X, X.double()), TypeError, "v must.*float32, got torch.float64"),
        (lambda: Sphere(3).retract(X, X.to("meta")), ValueError, "v must be on.*cpu, got meta"),
        (lambda: Sphere(3).retract(X), TypeError, "missing the argument 'v'"),
        (lambda: Sphere(3).project(X.long()), TypeError, "floating-point dtype, got torch.int64"),
        (lambda: Sphere(3).project(X * 1j), TypeError, "real floating-point"),
        (lambda: Sphere(3).project(X.to_sparse()), TypeError, "dense"),
        (lambda: Sphere(3).project("abc"), TypeError, "real numbers, got str"),
        (lambda: Sphere(3).project([[1, 2, 3], [1]]), TypeError, "a must be a tensor, array"),
        (lambda: Sphere(3).project(X / 0), ValueError, "holds NaN or inf"),
        (lambda: Sphere(3).dist(X.expand(2, 3), X.expand(4, 3)), ValueError, "must broadcast"),
        (lambda: Sphere(3).random_point(dtype=torch.int32), ValueError, "dtype must be one of"),
        (lambda: PAIR.project(X), TypeError, "a must be a tuple of 2 parts"),
        (lambda: PAIR.project((X,)), ValueError, "2 parts.*got 1"),
        (lambda: PAIR.contains((X.expand(2, 3), X.expand(4, 3))), ValueError, "broadcast"),
        (lambda: NAMED.project({"v": X}), ValueError, r"keys \['u'\], got \['v'\]"),
        (lambda: Cylinder().exp(X, X), NotImplementedError, "exp is not implemented on Cylinder"),
        (
            lambda: Stiefel(3, 1).parallel_transport(*[X[:, None]] * 3),
            NotImplementedError,
            "on Stiefel",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_arrays_and_lists_become_tensors():
    a = np.arange(6.0).reshape(3, 2)
    frozen = a.copy()
    frozen.flags.writeable = False
    expected = Stiefel(3, 2).project(torch.tensor(a))
    for form in (
        a,
        frozen,
        np.asfortranarray(a),
        a[::-1].copy()[::-1],
        a.astype(">f8"),
        a.tolist(),
    ):
        same(Stiefel(3, 2).project(form), expected)
    same(Stiefel(3, 2).project(a.astype(int)), expected)
    assert Stiefel(3, 2).project(a.astype(np.float32)).dtype == torch.float32


def test_lists_follow_the_tensor_beside_them():
    close(Sphere(3).dist(y=X, x=[0, 0, 1]), torch.tensor(np.pi / 2, dtype=torch.float32), 1e-6)


def test_norms_neither_overflow_nor_underflow():
    v = torch.tensor([[3e30, 4e30], [3e-30, 4e-30]])
    close(Euclidean(2).norm(v, v), torch.tensor([5e30, 5e-30]), 0, 1e-6)


def test_a_step_honours_an_operation_that_a_subclass_replaces():
    class Geodesic(Stiefel):
        def retract(self, x, v):
            return self.exp(x, v)

    manifold = Geodesic(5, 2)
    x = manifold.random_point(dtype=F64)
    v = manifold.random_tangent(x)
    close(manopt.GradientDescent(manifold).step(1.0, x, -v)[0], Stiefel(5, 2).exp(x, v))


def test_a_plain_class_has_a_config_if_it_keeps_its_arguments():
    class Line(manopt.Manifold):
        def __init__(self, n):
            self.shape, self.dim = (n,), n

    line = Line(4)
    with pytest.raises(TypeError, match="keep its constructor argument 'n'"):
        line.to_config()
    line.n = 4
    assert manopt.Manifold.from_config(line.to_config()).shape == (4,)


def test_a_mixin_takes_its_place_in_the_order_of_classes():
    class AlongGeodesics(manopt.Manifold):
        def retract(self, x, v):
            return self.exp(x, v)

    v = torch.tensor([0.0, 0.0, 1.0])
    for bases in ((Sphere, AlongGeodesics), (AlongGeodesics, Sphere)):
        manifold = type("Mixed", bases, {})(3)
        close(manopt.GradientDescent(manifold).step(1.0, X, -v)[0], Sphere(3).exp(X, v), 1e-6)
