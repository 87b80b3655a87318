"""A subclass of a built-in manifold keeps its parent's state, and its overrides take effect."""

import copy
import pickle

import pytest
import torch
from subclasses import AlongGeodesics
from support import F64, MANIFOLDS, MASS, close, over, parts, same

import manopt
from manopt import SPD, Grassmann, Sphere, Stiefel
from manopt.optim import RiemannianAdam

BUILT_IN = [m for m in MANIFOLDS if parts(m) == [m] and type(m).__name__ in manopt.__all__]


def subclassed(manifold, **methods):
    """The same manifold, with each named method replaced by a function of the parent's."""

    def override(name, change):
        return lambda self, *args: change(getattr(type(manifold), name)(self, *args), *args)

    kind = type("Own", (type(manifold),), {k: override(k, v) for k, v in methods.items()})
    if not hasattr(manifold, "_shape"):
        return kind(**manifold._arguments())
    return kind(*manifold.shape, **({"field": "complex"} if manifold._complex else {}))


def unchanged(result, *_):
    return result


@over(BUILT_IN)
@pytest.mark.parametrize("name", ["dist", "retract", "project", "to_tangent", "inner"])
def test_a_subclass_goes_on_from_its_parents_state(manifold, name):
    own = subclassed(manifold, **{name: unchanged})
    x, state = manopt.Adam(manifold).many_steps(
        0.05, 2, torch.cos, manifold.random_point(dtype=F64)
    )
    ends = [manopt.Adam(m).step(0.05, x, x.sin(), state) for m in (own, manifold)]
    # A subclass's state has one more entry.
    close((ends[0][0], {k: ends[0][1][k] for k in state}), ends[1], 0 if name == "dist" else 1e-10)


def test_skew_momentum_is_known_even_in_a_copy_without_its_mark():
    manifold = manopt.SpecialOrthogonal(3)
    x, state = manopt.Adam(manifold).many_steps(0.1, 2, torch.cos, manifold.random_point())
    copied = {name: value.clone() for name, value in state.items()}
    own = subclassed(manifold, dist=unchanged)
    same(
        manopt.Adam(own).step(0.1, x, x, copied)[0], manopt.Adam(manifold).step(0.1, x, x, state)[0]
    )


def test_the_same_in_an_optimizer():
    manifold = manopt.SpecialOrthogonal(3)
    weight = torch.nn.Parameter(manifold.random_point(dtype=F64))
    weight.grad = torch.randn_like(weight)
    (parent := RiemannianAdam([{"params": [weight], "manifold": manifold}], 0.1)).step()
    twin = copy.deepcopy(weight)
    twin.grad = weight.grad
    own = subclassed(manifold, retract=unchanged)
    (child := RiemannianAdam([{"params": [twin], "manifold": own}])).load_state_dict(
        parent.state_dict()
    )
    for _ in range(2):
        parent.step()
        child.step()
        child.load_state_dict(dict(child.state_dict()))
    close(twin, weight)


@over(BUILT_IN)
def test_retraction_and_step_end_in_a_subclasses_projection(manifold, either_path):
    x, home = manifold.random_point(2, dtype=F64)
    own, v = subclassed(manifold, project=lambda *_: home), 0.1 * manifold.random_tangent(x)
    same(own.retract(x, v), home)
    same(manopt.GradientDescent(own).step(0.1, home, v)[0], home)


@over(
    [Sphere(3, radius=2), Stiefel(5, 2), Stiefel(5, 2, metric="canonical"), Grassmann(5, 2, B=MASS)]
)
def test_a_retraction_by_projection_projects_the_sum(manifold):
    x = manifold.random_point(dtype=F64)
    v = manifold.random_tangent(x)
    same(subclassed(manifold, project=lambda _, a: a).retract(x, v), x + v)


@pytest.mark.parametrize("radius", [1, 2])
def test_a_submanifold_made_by_two_overrides(radius):
    mask = torch.tensor([1, 1, 0], dtype=F64)

    class Equator(Sphere):
        def project(self, a):
            return super().project(a * mask)

        def to_tangent(self, x, a):
            return super().to_tangent(x, a * mask)

    x, pull = torch.tensor([[radius, 0, 0], [3, 4, 9]], dtype=F64)
    end, state = manopt.Momentum(Equator(3, radius=radius), 0.5).many_steps(
        0.1, 200, lambda x: -pull, x
    )
    close((end, state["velocity"]), (radius * pull * mask / 5, 0 * x))


def test_a_geodesic_follows_a_subclasses_exponential():
    own = subclassed(SPD(2, metric="log-cholesky"), exp=lambda y, x, v: x)
    x, y = own.random_point(2, dtype=F64)
    same(own.geodesic(t=0.5, y=y, x=x), x)


def test_an_override_counts_whatever_module_it_claims_to_be_from():
    class Idle(Stiefel):
        def retract(self, x, v):
            return x

        retract.__module__ = Stiefel.retract.__module__

    x = Stiefel(3, 3).random_point()
    same(manopt.Adam(Idle(3, 3)).step(0.1, x, x.cos())[0], x)


def test_a_pickle_keeps_a_subclasses_own_attributes():
    own = AlongGeodesics(2, metric="log-euclidean")
    own.note = "kept"
    twin, (x, y) = pickle.loads(pickle.dumps(own)), own.random_point(2)
    assert twin.note == "kept"
    same(twin.dist(x, y), SPD(2, metric="log-euclidean").dist(x, y))
