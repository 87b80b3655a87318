"""A solver's geometry on rows is that of the manifold, by whichever path it is computed."""

import pytest
import torch

import manopt
from manopt import SPD, Euclidean, Lorentz, Oblique, Positive, Product, Simplex, Sphere, Stiefel
from manopt.manifolds.product import flatten, map_parts
from manopt.solvers._space import Space
from manopt.solvers._variables import Variables

F64 = torch.float64
MANIFOLDS = [
    Oblique(3, 4),
    Product([Sphere(3), Euclidean(2), Stiefel(4, 2), Oblique(2, 3)]),
    Product([Sphere(3), Sphere(5)], weights=[2, 3]),
    SPD(3),
    SPD(9),
    SPD(2, field="complex"),
    SPD(3, metric="bures-wasserstein"),
    Lorentz(3),
    Simplex(4),
    Product([Euclidean(2), SPD(2), Sphere(3), Positive(2)], weights=[1, 2, 3, 4]),
]


def space_at(manifold, x, batch=()):
    return Space(manifold, flatten(manifold, x, "x"), batch)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_rows_follow_the_manifold(manifold, batch):
    x, y, a, b = (manifold.random_point(*batch, dtype=F64) for _ in range(4))
    space = space_at(manifold, x, batch)

    def rows(point):
        return space.join(flatten(manifold, point, "point"))

    u, v = (map_parts(lambda part: part / 10, manifold.to_tangent(x, c)) for c in (a, b))
    here, stack, close = space.start, torch.stack([rows(u), rows(v)]), torch.testing.assert_close
    close(space.gradient(here, rows(a)), rows(manifold.riemannian_gradient(x, a)))
    close(space.retract(here, rows(u)), rows(manifold.retract(x, u)))
    close(space.tangent(here, torch.stack([rows(a), rows(b)])), 10 * stack)
    close(
        space.hessian(here, rows(a), rows(b), rows(u)),
        rows(manifold.riemannian_hessian(x, a, b, u)),
    )
    close(space.transport(here, rows(y), stack)[1], rows(manifold.transport(x, y, v)))
    close(space.inner(here, rows(u), stack)[1].view(batch), manifold.inner(x, u, v))
    close(space.quick_norm(here, rows(u)).view(batch), manifold.norm(x, u))
    close(space.from_coordinates(here, space.coordinates(here, stack)), stack)


def test_a_point_that_is_written_to_is_factorised_again():
    space = space_at(SPD(2), torch.eye(2, dtype=F64))
    x, v = space.start.clone(), space.start
    assert space.inner(x, v, v).item() == pytest.approx(2)
    assert space.inner(x.mul_(2), v, v).item() == pytest.approx(1 / 2)


def test_transport_of_definite_matrices_is_parallel():
    manifold = SPD(4)
    x, y, v = manifold.random_point(3, 5, dtype=F64)
    torch.testing.assert_close(manifold.transport(x, y, v), manifold.parallel_transport(x, y, v))


@pytest.mark.parametrize("n", [1, 50])
def test_the_size_of_a_positive_entry_does_not_depend_on_their_number(n):
    space = space_at(Positive(n), Positive(n).random_point(dtype=F64))
    assert Variables(space).sizes(space.start).eq(1).all()


def test_a_large_batch_of_rotations_finds_each_polar_factor():
    manifold, a = manopt.SpecialOrthogonal(3), torch.randn(1200, 3, 3, dtype=F64)
    start = manifold.random_point(1200, dtype=F64)
    result = manopt.minimize(lambda x: (x - a).square().sum((-2, -1)), manifold, start)
    assert result.success.all()
    torch.testing.assert_close(result.x, manifold.project(a))
