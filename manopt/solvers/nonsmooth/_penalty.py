"""The user's penalty, read and checked, on rows."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._start import label
from ...manifolds import SPD, Euclidean, FixedRank, Manifold, Product, Stiefel, Tucker
from ...manifolds._linalg.products import widen
from ...manifolds.product import leaves_of
from ...penalties import L1, GroupL1
from .._hessian import Operator
from .._invariance import is_invariant
from .._objective import Functions, Objective
from .._space import Space, dot, magnitude
from ..problem import Problem
from ..sample import Sample
from ._linear import conjugate_gradients
from ._penalty_terms import Custom, Norms, Prox, Term, soft_threshold

# The roundings that a prox may add up to.
_ROUNDINGS = 4
# A prox is compared with its value at step lengths that differ by this factor.
_SPREAD = 16


class RowPenalty:
    """The sum of the factors' penalties. Each part of a point may have a step length of its own."""

    def __init__(self, given: Any, space: Space) -> None:
        self.space, self.terms = space, []
        for _, leaf in leaves_of(space.manifold):
            _require_ambient_metric(leaf)
        named = _by_factor(given, space.manifold, "penalty")
        for (name, part), leaf, x in zip(
            named, space.leaves, space.split(space.start), strict=True
        ):
            self.terms.append(_term(part, name, leaf, x, space.batch))
            if leaf._quotient and space.count:
                _require_invariance(self.terms[-1], name, Space(leaf, [x], space.batch))
        #: What the step length is divided by at each entry, which undoes the variables' units;
        #: None for 1. And the same for each factor, with the weights of a product.
        self.stiffness: Tensor | None = None
        self._divisors: list[Tensor | float] = list(space.leaf_weights)
        self.eps = max(term.eps for term in self.terms)
        self.roughness = max(term.roughness for term in self.terms)
        #: Whether the faces are known to be sets of zeros.
        self.zeroes = not any(isinstance(term, Custom) for term in self.terms)
        self.entrywise = all(term.entrywise for term in self.terms)

    @functools.cached_property
    def weights(self) -> Tensor:
        """Those of an `entrywise` penalty, as rows."""
        pairs = zip(self.terms, self.space.split(self.space.start), strict=True)
        return self.space.join([term.weights.expand(x.shape) for term, x in pairs])

    def value(self, x: Tensor) -> Tensor:
        if self.entrywise:
            return dot(self.weights, x.abs())
        parts = zip(self.terms, self.space.split(x), strict=True)
        return functools.reduce(torch.add, (term.value(a) for term, a in parts))

    def prox(self, w: Tensor, t: Tensor) -> Prox:
        if self.entrywise:
            return soft_threshold(w, t * self.displacement(self.weights))
        space, parts = self.space, []
        for term, a, divisor in zip(self.terms, space.split(w), self._divisors, strict=True):
            own = t.view(term.step_shape(a))
            parts.append(
                term.prox(a, own / divisor if isinstance(divisor, Tensor) or divisor != 1 else own)
            )

        def joined(maps: list[Any]) -> Operator:
            return lambda a: space.join([f(b) for f, b in zip(maps, space.split(a), strict=True)])

        points, shrinkages, derivatives, inverses = map(list, zip(*parts, strict=True))
        inverse = joined(inverses) if all(inverses) else None
        return Prox(space.join(points), space.join(shrinkages), joined(derivatives), inverse)

    def rounding(self, w: Tensor) -> Tensor:
        """That of each entry of the prox at `w`."""
        return _ROUNDINGS * self.eps * magnitude(w)

    def error(self, v: Tensor) -> Tensor:
        """That of each entry of a product of the derivative of prox with `v`."""
        return _ROUNDINGS * self.roughness * magnitude(v)

    def inverted(self, prox: Prox, b: Tensor, v: Tensor) -> Tensor:
        """D⁺b, for the derivative D of `prox`, where b comes from a product of D with `v`."""
        if prox.inverse is not None:
            return prox.inverse(b)
        return conjugate_gradients(prox.derivative, b, v.shape[-1] ** 0.5 * self.error(v))

    def subgradient(self, shrinkage: Tensor, t: Tensor) -> Tensor:
        """The Euclidean gradient that a step of length `t` turns into this shrinkage."""
        s = self.stiffened(shrinkage) / t
        return s if self.space.weights is None else s * self.space.weights

    def displacement(self, egrad: Tensor) -> Tensor:
        """How far a Euclidean gradient moves each entry, for a step length of 1."""
        v = self.space.unweighted(egrad)
        return v if self.stiffness is None else v / self.stiffness

    def stiffened(self, v: Tensor) -> Tensor:
        return v if self.stiffness is None else self.stiffness * v

    def share_steps(self, stiffness: Tensor) -> Tensor:
        """Divide the step lengths by these rows, as far as prox allows; returns the rows used."""
        space, parts = self.space, []
        for i, (leaf, a) in enumerate(zip(space.leaves, space.split(stiffness), strict=True)):
            term = self.terms[i]
            own = term.pooled(a.real) if type(leaf) is Euclidean else term.largest(a.real)
            self._divisors[i], own = space.leaf_weights[i] * own, own.expand(a.shape)
            parts.append(torch.complex(own, own) if a.is_complex() else own)
        self.stiffness = space.join(parts)
        return self.stiffness

    def require_agreement(self, x: Tensor, t: Tensor) -> None:
        """Raise unless `prox` gives subgradients of `value`, as it does for a convex penalty.

        Otherwise the solver would minimise one function and report another.
        """
        space = self.space
        if self.zeroes:
            return
        x, size = x.to(space.wide), x.square().mean(-1, keepdim=True).sqrt()
        near = x + space.fixed_noise(0, 2) * size.where(size > 0, 1)
        found = []
        for a, step in itertools.product(near, (t / _SPREAD, t, _SPREAD * t)):
            z, shrinkage, _, _ = self.prox(a, step)
            found.append((z, self.value(z), shrinkage / step, step))
        if not all((z.isfinite().all() & h.isfinite().all()) for z, h, _, _ in found):
            raise ValueError(
                "penalty.prox(x, t) must be finite, and so must penalty.value there; "
                "the value of a constraint must forgive the rounding of its prox"
            )
        others = [(z, h) for z, h, _, _ in found] + [(a, self.value(a)) for a in near]
        wrong = space.column(False)
        for (z, h, s, step), (y, value) in itertools.product(found, others):
            rounding = space.eps**0.5 * (
                h.abs() + value.abs() + space.inner(x, s.abs(), z.abs() + y.abs())
            )
            rounding = (
                rounding + _ROUNDINGS * self.eps * space.inner(x, z.abs(), (y - z).abs()) / step
            )
            wrong |= value < h + space.inner(x, s, y - z) - rounding
        if wrong.any():
            raise ValueError(
                "penalty.prox(x, t) must minimise t * value(z) + |z - x|^2 / 2 for a convex value, "
                "but they disagree. Check that both have the same weight and that prox uses t. A "
                "penalty that is not convex may be split: put its smooth concave part in the cost."
            )


def _by_factor(given: Any, manifold: Manifold, name: str) -> Iterator[tuple[str, Any]]:
    """What was given for each factor, and its name."""
    if not isinstance(manifold, Product):
        yield name, given
        return
    factors = manifold.factors
    keys = list(factors) if isinstance(factors, Mapping) else list(range(len(factors)))
    if given is None or type(given) in (L1, GroupL1):
        given = dict.fromkeys(keys, given)
    elif isinstance(factors, Mapping) and isinstance(given, Mapping) and set(given) <= set(keys):
        given = {key: given.get(key) for key in keys}
    elif (
        isinstance(factors, Mapping)
        or not isinstance(given, (tuple, list))
        or len(given) != len(keys)
        or _is_pair(given)
    ):
        form = f"a dict with keys among {keys}" if isinstance(factors, Mapping) else "a tuple"
        raise TypeError(
            f"{name} on a Product must be {form}, with a penalty or None for each of the "
            f"{len(keys)} factors, or one L1 or GroupL1 for all; got {given!r}"
        )
    for key in keys:
        yield from _by_factor(given[key], factors[key], label(name, (key,)))


def _is_pair(given: Any) -> bool:
    functions = isinstance(given, (tuple, list)) and len(given) == 2
    return functions and all(callable(f) and not hasattr(f, "prox") for f in given)


def _takes(function: Any, count: int) -> bool:
    """Whether `function` may be called with so many arguments, as far as its signature tells."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except ValueError:
        return True
    except TypeError:
        return False
    return True


def _term(given: Any, name: str, leaf: Manifold, x: Tensor, batch: tuple[int, ...]) -> Term:
    if given is None:
        return Term(x, batch)
    if type(given) in (L1, GroupL1):
        return Norms(given, name, x, batch, len(leaf.shape))
    pair: Any = given if _is_pair(given) else [getattr(given, a, None) for a in ("value", "prox")]
    if isinstance(given, type) or not all(map(callable, pair)):
        raise TypeError(
            f"{name} must be such as manopt.penalties.L1(0.1), or have the methods value(x) and "
            f"prox(x, t), or be a pair of those functions; got {given!r}. A sum of penalties needs "
            'a prox of its own; without one, add it to the cost and use method="nonsmooth"'
        )
    if not (_takes(pair[0], 1) and _takes(pair[1], 2)):
        raise TypeError(f"{name} must have the functions value(x) and prox(x, t), in that order")
    return Custom(pair[0], pair[1], name, x, batch)


def _require_ambient_metric(leaf: Manifold) -> None:
    if leaf._ambient_metric:
        return
    if isinstance(leaf, (FixedRank, Tucker)):
        raise ValueError(
            f"penalty= makes no sense on the quotient {leaf!r}: the entries of a point are those "
            "of its factors, which many choices give for the same product"
        )
    advice = 'add a penalty to the cost, and use method="nonsmooth"'
    if isinstance(leaf, Stiefel) and leaf.B is None:
        advice = "use the default metric, which has the same minima"
    elif isinstance(leaf, SPD):
        advice = "use Symmetric(n), with a cost that is inf unless x is positive definite"
    raise ValueError(
        "penalty= needs the metric of the surrounding space, in which a prox is defined, but "
        f"{leaf!r} has its own; {advice}"
    )


def _require_invariance(term: Term, name: str, space: Space) -> None:
    """The check is of the Moreau envelope, since the value of a constraint is mostly inf.

    A prox also works off the manifold, so the rows are stretched, which commutes with rotations.
    """

    def envelope(x: Tensor) -> Tensor:
        w = widen(x) * torch.linspace(1, 2, x.shape[-2], device=x.device).unsqueeze(-1)
        t = w.real.new_full(term.step_shape(w), term.roughness)
        z, shrinkage, _, _ = term.prox(w, t)
        squares = term.rows(shrinkage.abs().square() / (2 * t)).sum(-1)
        return term.value(z).view(space.batch) + squares

    problem = Problem(Objective(Functions(envelope), space))
    x = space.join(space.each("project", space.fixed_noise(1)))
    here = Sample.without_gradient(x, problem.cost(x))
    if not is_invariant(problem, here, differenced=True).all():
        raise ValueError(
            f"{name} makes no sense on the quotient {space.manifold!r}: x and x @ Q are the same "
            "point for every orthogonal Q, but the penalty tells them apart. GroupL1 over rows "
            "does not. For sparse entries use Stiefel in place of Grassmann, and Euclidean for the "
            "factor of a semidefinite matrix."
        )
