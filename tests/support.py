"""The lists that the suites run over, and arithmetic on points that may be tuples or dicts."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves as leaves
from torch.utils._pytree import tree_map as each

import manopt
from manopt import Euclidean, Grassmann, Orthogonal, Product, SpecialOrthogonal, Sphere, Stiefel

F64 = torch.float64


@dataclass(frozen=True)
class Cylinder(manopt.Manifold):
    """A user's manifold that gives only what is required: a circle times a line."""

    radius: float = 2.0
    shape = (3,)
    dim = 2

    def project(self, a):
        ring = a[..., :2]
        return torch.cat([self.radius * ring / ring.norm(dim=-1, keepdim=True), a[..., 2:]], -1)

    def to_tangent(self, x, a):
        normal = torch.cat([x[..., :2] / self.radius, torch.zeros_like(x[..., 2:])], -1)
        return a - (a * normal).sum(-1, keepdim=True) * normal


WITH_LOG = [
    Euclidean(),
    Euclidean(3, 2),
    Sphere(2),
    Sphere(5),
    Grassmann(6, 2),
    Grassmann(5, 3),
    Grassmann(6, 2, retraction="qr"),
    Grassmann(6, 2, retraction="cayley"),
    Orthogonal(4),
    SpecialOrthogonal(2),
    SpecialOrthogonal(3),
    SpecialOrthogonal(5, retraction="qr"),
    SpecialOrthogonal(4, retraction="cayley"),
    manopt.Oblique(3, 2),
    manopt.ComplexCircle(3),
    manopt.Unitary(3),
    Euclidean(2, field="complex"),
    Sphere(3, field="complex"),
    Grassmann(4, 2, field="complex"),
    Product((manopt.Oblique(2, 2, field="complex"), Sphere(3))),
    Product((Sphere(3), Euclidean(2))),
    Product({"r": SpecialOrthogonal(3), "rest": Product((Grassmann(4, 2), Euclidean(2)))}),
]
WITH_EXP = [
    *WITH_LOG,
    Stiefel(4, 1),
    Stiefel(6, 3),
    Stiefel(4, 4),
    Stiefel(4, 2, field="complex"),
    Stiefel(4, 2, field="complex", retraction="qr"),
    Stiefel(3, 3, field="complex", retraction="cayley"),
    Stiefel(6, 3, retraction="qr"),
    Stiefel(6, 3, retraction="cayley"),
]
MANIFOLDS = [*WITH_EXP, Cylinder()]
REAL = [m for m in MANIFOLDS if not any(leaf._complex for _, leaf in m._leaves())]

STEPPERS = {
    "descent": manopt.GradientDescent,
    "momentum": manopt.Momentum,
    "nesterov": lambda m, **options: manopt.Momentum(m, nesterov=True, **options),
    "rmsprop": manopt.RMSProp,
    "adam": manopt.Adam,
    "amsgrad": lambda m, **options: manopt.Adam(m, amsgrad=True, **options),
    "element": lambda m, **options: manopt.Adam(m, second_moment="element", **options),
}


def over(manifolds):
    return pytest.mark.parametrize("manifold", manifolds, ids=repr)


every_stepper = pytest.mark.parametrize("make", STEPPERS.values(), ids=STEPPERS)


def scaled(t, v):
    return each(lambda a: t * a, v)


def minus(u, v):
    return each(torch.sub, u, v)


def noise(x):
    return each(torch.randn_like, x)


def entries(a):
    """The real numbers that make up a tensor."""
    return torch.stack([a.real, a.imag], -1) if a.is_complex() else a


def doubled(x):
    return each(lambda a: a.to(torch.promote_types(a.dtype, F64)), x)


def size(v):
    return torch.cat([a.flatten() for a in leaves(v)]).norm().item()


def close(actual, expected, atol=1e-12, rtol=0.0):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def same(actual, expected):
    close(actual, expected, atol=0)


def rounding(dtype):
    return 100 * torch.finfo(dtype).eps


def wavy_cost(manifold, like):
    """A smooth cost with no symmetry but the manifold's own, one value a point."""
    parts = [leaf for _, leaf in manifold._leaves()]
    weights = [
        torch.randn(_invariant(m, a).shape[-1], 3).to(entries(a)) for m, a in _pairs(parts, like)
    ]

    def cost(x):
        flat = [_invariant(m, a) for m, a in _pairs(parts, x)]
        return sum((a @ w / 2).sin().sum(-1) for a, w in zip(flat, weights, strict=True))

    return cost


def _pairs(parts, x):
    return zip(parts, leaves(x), strict=True)


def _invariant(manifold, x):
    batch = x.shape[: x.ndim - len(manifold.shape)]
    return entries(x @ x.mH if isinstance(manifold, Grassmann) else x).reshape(*batch, -1)
