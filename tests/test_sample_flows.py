"""On which manifolds `sample` is exact, and that it follows their geodesics."""

import math

import geoopt
import pytest
import torch
from subclasses import SUBCLASSES
from support import F64, MANIFOLDS, Cylinder, close

import manopt
from manopt.samplers._flows import flow_of

REASONS = {
    "bures": "end at singular matrices",
    "sparse": "dense matrix",
    "FixedRank": "rank falls",
    "Elliptope": "rank falls",
    "Spectrahedron": "rank falls",
    "Tucker": "rank falls",
    "DoublyStochastic": "no exp",
    "Cylinder": "no exp",
}


def reason(manifold):
    return next((why for word, why in REASONS.items() if word in repr(manifold)), None)


def short(manifold):
    return repr(manifold)[:40]


SINGLE = [m for m in (*MANIFOLDS, *SUBCLASSES) if not isinstance(m, manopt.Product)]


def inner(a, b):
    return (a.conj() * b).real.sum()


@pytest.mark.parametrize("manifold", [m for m in SINGLE if not reason(m)], ids=short)
def test_the_flow_is_reversible_and_follows_the_geodesic(manifold):
    x = manifold.random_point(dtype=F64)
    flow = flow_of(manifold, x)
    z = flow.position(x)
    w = flow.tangent(z, torch.randn_like(z))
    w = 0.2 * w / w.norm()

    def at(t):
        return flow.point(flow.advance(z, t * w)[0], x.dtype)

    end, velocity = flow.advance(z, w)
    close(flow.point(flow.advance(end, -velocity)[0], x.dtype), x, 1e-10)
    close(flow.point(flow.advance(end, velocity / 2)[0], x.dtype), at(1.5), 1e-10)
    assert velocity.norm().item() == pytest.approx(0.2)

    v, egrad = (at(1e-5) - at(-1e-5)) / 2e-5, torch.randn_like(x)
    close(inner(flow.gradient(z, egrad), w), inner(egrad, v), 1e-7)
    if isinstance(manifold, manopt.Simplex):  # A straight line in the log ratios.
        close((x.log() + v / x).softmax(-1), at(1), 1e-7)
    elif getattr(manifold, "metric", None) != "canonical":  # It has the other metric's volume.
        close(manifold.exp(x, v), at(1), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("manifold", [m for m in SINGLE if not reason(m)], ids=short)
def test_a_huge_step_gives_nan_or_a_point_of_the_manifold(manifold):
    x0 = manifold.random_point(3)
    flow = flow_of(manifold, x0)
    z = flow.position(manifold.random_point(3, dtype=F64))
    for size in (1e3, 1e12, 1e200, math.nan):
        y = flow.point(flow.advance(z, size * flow.tangent(z, torch.randn_like(z)))[0], x0.dtype)
        finite = y.reshape(3, -1).isfinite().all(-1)
        assert manifold.contains(y[finite]).all()


@pytest.mark.parametrize("manifold", [m for m in SINGLE if reason(m)], ids=short)
def test_a_refusal_names_the_manifold_and_the_reason(manifold):
    product = manopt.Product((manopt.Sphere(3), manifold))
    with pytest.raises(NotImplementedError, match=reason(manifold)) as refusal:
        manopt.sample(lambda x: x[0][0], product, product.random_point(dtype=F64), 1)
    assert f"sample cannot be exact on {manifold!r}" in str(refusal.value)


class Retracting(manopt.Sphere):
    def exp(self, x, v):
        return self.project(x + v)


class Stretched(manopt.Euclidean):
    def inner(self, x, u, v):
        return (u * v * x.exp()).sum(-1)


class Hemisphere(manopt.Sphere):
    def project(self, a):
        return super().project(torch.cat([a[..., :1].abs(), a[..., 1:]], -1))


class Screwing(manopt.SpecialEuclidean):
    """Screw motions keep their speed and compose, but are no geodesics."""

    def exp(self, x, v):
        return x @ torch.linalg.matrix_exp(x.inverse() @ v)


class Straight(manopt.SPD):
    def exp(self, x, v):
        return x + v


class Chords(Cylinder):
    def exp(self, x, v):
        return self.project(x + v)


@pytest.mark.parametrize(
    ("manifold", "why"),
    [
        (Retracting(3), "does not follow geodesics"),
        (Retracting(3, radius=1e5), "does not follow geodesics"),
        (Chords(), "does not follow geodesics"),
        (Screwing(3), "does not follow geodesics"),
        (Stretched(2), "a metric other than"),
        (Straight(2), "a metric other than"),
        (Hemisphere(3), "its own project"),
        (manopt.from_geoopt(geoopt.Sphere(), 3), "Use manopt's own"),
    ],
    ids=short,
)
def test_a_geometry_of_the_users_is_refused_unless_it_is_exact(manifold, why):
    with pytest.raises(NotImplementedError, match=why):
        manopt.sample(lambda x: x.sum(), manifold, manifold.random_point(dtype=F64), 1)


@pytest.mark.parametrize(
    "manifold", [manopt.Grassmann(4, 2), manopt.Flag(4, (2, 3)), manopt.KendallShape(4, 2)]
)
def test_a_density_on_a_quotient_must_not_depend_on_the_basis(manifold):
    with pytest.raises(ValueError, match="changes when their columns are rotated"):
        manopt.sample(lambda x: x[..., 0, 0], manifold, manifold.random_point(4), 1)


@pytest.mark.parametrize(
    ("manifold", "batch", "log_density"),
    [
        (manopt.Grassmann(3, 1), (), lambda x: x[2, 0]),
        (manopt.Grassmann(3, 1), (2,), lambda x: (x[0] * x[1]).sum()),
        (manopt.Grassmann(4, 2), (20,), lambda x: x[..., :2, :].det()),
        (manopt.Grassmann(3, 1, B=torch.eye(3) + 1), (20,), lambda x: x[..., 0, 0]),
        (manopt.Flag(3, (1, 2)), (3,), lambda x: x[..., 0, 0] * x[..., 0, 1]),
    ],
)
def test_nor_on_the_signs_of_its_columns(manifold, batch, log_density):
    with pytest.raises(ValueError, match="changes when their columns are negated"):
        manopt.sample(log_density, manifold, manifold.random_point(*batch), 1, measure="volume")
