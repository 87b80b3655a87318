"""The lists that the suites run over, and arithmetic on points that may be tuples or dicts."""

from dataclasses import dataclass

import pytest
import torch
from rules import Averaged, InPlace
from torch.utils._pytree import tree_leaves as leaves
from torch.utils._pytree import tree_map as each

import manopt
from manopt import Euclidean, Grassmann, Orthogonal, Product, SpecialOrthogonal, Sphere, Stiefel
from manopt.manifolds.product import leaves_of

F64 = torch.float64
METRICS = ["affine-invariant", "log-euclidean", "bures-wasserstein", "log-cholesky"]
PLANES = torch.tensor([[1.0, 2], [0, 1], [3, -1], [1, 1], [-2, 0]], dtype=F64)
MASS = torch.eye(5, dtype=F64) + PLANES @ PLANES.T / 10
BAND = MASS.triu(-1).tril(1)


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


MANIFOLDS = [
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
    Stiefel(4, 1),
    Stiefel(6, 3),
    Stiefel(4, 4),
    Stiefel(4, 2, field="complex"),
    Stiefel(4, 2, field="complex", retraction="qr"),
    Stiefel(3, 3, field="complex", retraction="cayley"),
    Stiefel(6, 3, retraction="qr"),
    Stiefel(6, 3, retraction="cayley"),
    Cylinder(),
    Sphere(3, radius=2.5),
    Sphere(5, subspace=PLANES),
    Sphere(5, radius=0.8, subspace=PLANES + 1j * PLANES.flip(0), complement=True, field="complex"),
    Stiefel(5, 2, metric="canonical"),
    Stiefel(3, 3, metric="canonical"),
    Stiefel(3, 2, metric="canonical", field="complex"),
    Stiefel(5, 2, B=MASS),
    Grassmann(5, 2, B=MASS),
    Grassmann(5, 2, B=MASS + 0.1j * (MASS.triu() - MASS.tril()), field="complex"),
    Stiefel(5, 2, B=BAND.to_sparse()),
    Stiefel(5, 2, B=BAND.to_sparse(), metric="canonical", retraction="cayley"),
    Grassmann(5, 2, B=BAND.to_sparse(), retraction="qr"),
    Grassmann(5, 2, B=(BAND + 0.1j * (BAND.triu() - BAND.tril())).to_sparse(), field="complex"),
    manopt.SpecialEuclidean(2),
    manopt.SpecialEuclidean(3),
    *(manopt.SPD(3, metric=metric) for metric in METRICS),
    *(manopt.SPD(2, metric=metric, field="complex") for metric in METRICS),
    manopt.Positive(2, 2),
    manopt.Symmetric(3),
    manopt.SkewSymmetric(3),
    manopt.FixedRank(4, 3, 2),
    manopt.Tucker((4, 3, 3), (3, 2, 2)),
    manopt.PSDFixedRank(5, 2),
    manopt.PSDFixedRank(4, 2, field="complex"),
    manopt.Elliptope(5, 2),
    manopt.Spectrahedron(5, 2),
    manopt.PoincareBall(3),
    manopt.PoincareBall(2, c=0.3),
    manopt.Lorentz(3),
    manopt.Lorentz(2, c=0.4),
    manopt.Simplex(4),
    manopt.DoublyStochastic(3),
    manopt.Flag(6, (1, 3, 4)),
    manopt.Flag(4, (2, 3, 4), retraction="cayley"),
    manopt.Flag(4, (1, 3), field="complex", retraction="qr"),
    manopt.KendallShape(5, 3),
    manopt.KendallShape(4, 2),
    manopt.SpecialUnitary(3),
    manopt.SpecialUnitary(2, retraction="qr"),
    manopt.SpecialUnitary(4, retraction="cayley"),
    Product({"mean": manopt.PoincareBall(2), "spread": manopt.SPD(2)}),
]


def _geometry(manifold):
    if "sparse" in repr(manifold):
        return "sparse"
    return type(manifold), getattr(manifold, "metric", None)


SLOW = [m for i, m in enumerate(MANIFOLDS) if _geometry(m) in map(_geometry, MANIFOLDS[:i])]
SLOW = [
    m for m in SLOW if m not in (Euclidean(3, 2), Sphere(5), SpecialOrthogonal(3), Stiefel(6, 3))
]
# These are built from the formulas of others, and have quick tests in files of their own.
SLOW += [m for m in MANIFOLDS if type(m).__name__ in ("Flag", "KendallShape", "SpecialUnitary")]
SLOW += [m for m in MANIFOLDS if isinstance(m, manopt.Tucker)]  # So has this, which costs more.


def has(manifold, operation):
    """Whether `exp`, `log`, `dist` or `parallel_transport` exists; the manual's table pins this."""
    x = manifold.random_point(dtype=F64, generator=torch.Generator().manual_seed(0))
    zero = each(torch.zeros_like, x)
    arguments = {"exp": (x, zero), "parallel_transport": (x, x, zero)}.get(operation, (x, x))
    try:
        getattr(manifold, operation)(*arguments)
    except NotImplementedError:
        return False
    return True


def parts(manifold):
    return [leaf for _, leaf in leaves_of(manifold)]


def is_open(manifold):
    """Whether a path can run out of the manifold, or out of the range of a dtype."""
    return any(leaf._limit(F64) for leaf in parts(manifold))


WITH_EXP, WITH_LOG, WITH_TRANSPORT = (
    [m for m in MANIFOLDS if has(m, name)] for name in ("exp", "log", "parallel_transport")
)
REAL = [m for m in MANIFOLDS if not any(leaf._complex for _, leaf in leaves_of(m))]


def _per_element(manifold, **options):
    if not all(leaf._ambient_metric for leaf in parts(manifold)):
        pytest.skip("refused under another metric")
    return manopt.Adam(manifold, second_moment="element", **options)


STEPPERS = {
    "descent": manopt.GradientDescent,
    "momentum": manopt.Momentum,
    "nesterov": lambda m, **options: manopt.Momentum(m, nesterov=True, **options),
    "rmsprop": manopt.RMSProp,
    "adam": manopt.Adam,
    "amsgrad": lambda m, **options: manopt.Adam(m, amsgrad=True, **options),
    "element": _per_element,
    "muon": manopt.Muon,
    "own": InPlace,
    "declared": Averaged,
}


def over(manifolds):
    """A test for each manifold. Of the common list, the quick run takes one of each geometry."""
    cases = [pytest.param(m, marks=[pytest.mark.slow] * (m in SLOW)) for m in manifolds]
    return pytest.mark.parametrize("manifold", cases if len(cases) > 20 else manifolds, ids=repr)


_SLOW_STEPPERS = ("declared", "muon")


def _over_steppers(names):
    slow = [pytest.mark.slow]
    cases = [pytest.param(STEPPERS[n], id=n, marks=slow * (n in _SLOW_STEPPERS)) for n in names]
    return pytest.mark.parametrize("make", cases)


every_stepper = _over_steppers(STEPPERS)
every_built_in_stepper = _over_steppers([n for n in STEPPERS if n not in ("own", "declared")])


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
    weights = [torch.randn(a.shape[-1], 3).to(a) for a in invariants(manifold, like)]

    def cost(x):
        pairs = zip(invariants(manifold, x), weights, strict=True)
        return sum((a @ w / 2).sin().sum(-1) for a, w in pairs)

    return cost


def invariants(manifold, x):
    """For each factor, a row of real numbers that is the same for every form of one point."""
    return [_invariant(m, a) for m, a in zip(parts(manifold), leaves(x), strict=True)]


def _invariant(manifold, x):
    batch = x.shape[: x.ndim - len(manifold.shape)]
    if isinstance(manifold, manopt.Flag):
        x = torch.cat([x[..., :k] @ x[..., :k].mH for k in manifold.signature], -1)
    elif manifold._quotient:
        x = manifold.to_dense(x) if hasattr(manifold, "from_factors") else x @ x.mH
    return entries(x).reshape(*batch, -1)
