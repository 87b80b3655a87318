"""The user's penalty, read and checked, on rows."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._start import label
from ...manifolds import SPD, Euclidean, FixedRank, Manifold, Product, Stiefel, Tucker
from ...manifolds._linalg.factorisations import qr
from ...manifolds.product import leaves_of
from ...penalties import L1, GroupL1
from .._space import Space, dot, fixed_generator
from ._penalty_terms import Custom, Norms, Prox, Term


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
                _require_invariance(self.terms[-1], name, leaf, x)
        #: What the step length is divided by in each factor.
        self.divisors: list[Tensor | float] = list(space.leaf_weights)
        self.eps = max(term.eps for term in self.terms)
        self.roughness = max(term.roughness for term in self.terms)

    def value(self, x: Tensor) -> Tensor:
        parts = zip(self.terms, self.space.split(x), strict=True)
        return sum((term.value(a).reshape(-1, 1) for term, a in parts), self.space.column(0))

    def prox(self, w: Tensor, t: Tensor) -> Prox:
        space = self.space
        parts = [
            term.prox(a, t.view(term.step_shape(a)) / divisor)
            for term, a, divisor in zip(self.terms, space.split(w), self.divisors, strict=True)
        ]

        def derivative(a: Tensor) -> Tensor:
            return space.join([p.derivative(b) for p, b in zip(parts, space.split(a), strict=True)])

        point, shrinkage = (space.join([part[i] for part in parts]) for i in (0, 1))  # type: ignore[misc]
        return Prox(point, shrinkage, derivative)

    def share_steps(self, stiffness: Tensor) -> Tensor:
        """Divide the step lengths by these rows, as far as prox allows; returns the rows used."""
        space, parts = self.space, []
        for i, (leaf, a) in enumerate(zip(space.leaves, space.split(stiffness), strict=True)):
            term = self.terms[i]
            own = term.pooled(a.real) if type(leaf) is Euclidean else term.largest(a.real)
            self.divisors[i], own = space.leaf_weights[i] * own, own.expand(a.shape)
            parts.append(torch.complex(own, own) if a.is_complex() else own)
        return space.join(parts)

    def require_agreement(self, x: Tensor, t: Tensor) -> None:
        """Raise unless `prox` gives subgradients of `value`, as it does for a convex penalty.

        Otherwise the solver would minimise one function and report another.
        """
        space = self.space
        if not any(isinstance(term, Custom) for term in self.terms):
            return
        x, size = x.to(space.wide), x.square().mean(-1, keepdim=True).sqrt()
        near = x + space.noise(fixed_generator(), 2) * size.where(size > 0, 1)
        found = []
        for a, step in itertools.product(near, (t / 16, t, 16 * t)):
            z, shrinkage, _ = self.prox(a, step)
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
            rounding = rounding + 4 * self.eps * space.inner(x, z.abs(), (y - z).abs()) / step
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
        return Term(batch)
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


def _require_invariance(term: Term, name: str, leaf: Manifold, x: Tensor) -> None:
    """On these quotients, x and xQ are the same point for every orthogonal Q."""
    generator, wide = fixed_generator(), torch.promote_types(x.dtype, torch.float64)
    a, b = (
        torch.randn(shape, generator=generator, dtype=wide, device="cpu").to(x.device)
        for shape in (x.shape, (x.shape[-1],) * 2)
    )
    turn = qr(b)[0] if x.shape[-1] > 1 or x.is_complex() else -torch.ones_like(b)
    t, allowed = a.real.new_ones(term.step_shape(x)), torch.finfo(x.dtype).eps ** 0.5
    # The value of a constraint is mostly inf, so its prox has to tell.
    pairs = (
        (term.value(a @ turn), term.value(a)),
        (term.prox(a @ turn, t).shrinkage, term.prox(a, t).shrinkage @ turn),
    )
    for (p, q), least in zip(pairs, (0, 16 * term.eps), strict=True):
        p, q = (term.rows(c).abs() for c in (p - q, q))
        if (dot(p, p).sqrt() > allowed * dot(q, q).sqrt() + least * a.norm()).any():
            raise ValueError(
                f"{name} makes no sense on the quotient {leaf!r}: x and x @ Q are the same point "
                "for every orthogonal Q, but the penalty tells them apart. GroupL1 over rows does "
                "not. For sparse entries use Stiefel in place of Grassmann, and Euclidean for the "
                "factor of a semidefinite matrix."
            )
