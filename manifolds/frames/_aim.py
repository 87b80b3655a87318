"""The exponential of the Stiefel manifold at the first p axes, and solves with its derivative.

There a velocity [A; B] has the generator Ω = [2βA, −Bᴴ; B, 0], and leads to the first p columns of
exp(Ω), times exp((1 − 2β)A), where β is the weight that the metric gives to A.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._linalg.angles import rotation_exp
from .._linalg.dexp import dexp_weights, reweighted
from .._linalg.krylov import conjugate_gradients
from .._linalg.polar import q_factor
from .._linalg.products import dot, gram, identity, length, matmul, skew

# Up to this many entries in a velocity, a factorisation costs less than conjugate gradients.
_DENSE = 48


class Aim:
    """Where a velocity leads."""

    def __init__(self, velocity: Tensor, weight: float) -> None:
        self.weight = weight
        self.generator, self.turn = _generators(velocity, 2 * weight, 1)
        self.left = rotation_exp(self.generator)
        self.right = rotation_exp((1 - 2 * weight) * self.turn)

    def seen_from_end(self, a: Tensor) -> Tensor:
        """`a` under the isometry that takes the geodesic's end to the first p axes."""
        return matmul(gram(self.left, a), self.right.mH)

    def seen_from_start(self, a: Tensor) -> Tensor:
        return matmul(matmul(self.left, a), self.right)


class Derivative:
    """The derivative J of the end, as seen from there, by the velocity; or the adjoint of J.

    Both sides are in coordinates that are orthonormal for the metric.
    """

    def __init__(self, aim: Aim, adjoint: bool = False) -> None:
        self.weight, self.p = aim.weight, aim.turn.shape[-1]
        self.outer = dexp_weights(aim.generator)
        self.inner = dexp_weights((2 * aim.weight - 1) * aim.turn)
        self.there: Callable[[Tensor], Tensor] = self._adjoint if adjoint else self._forward
        self.back: Callable[[Tensor], Tensor] = self._forward if adjoint else self._adjoint

    def solve(
        self, b: Tensor, damping: Tensor, accuracy: Tensor | float, most: int
    ) -> tuple[Tensor, Tensor]:
        """The z with the least ‖Jz − b‖² + damping ‖z‖², and whether `most` iterations found it."""
        if b.shape[-2] * self.p > _DENSE:
            return conjugate_gradients(
                lambda z: self.back(self.there(z)) + damping * z,
                self.back(b),
                lambda u, v: dot(u, v, 2, keepdim=True),
                accuracy,
                most,
            )
        basis = _basis(b)
        rows = _entries(basis)
        images = self.there(basis.view(len(basis), *[1] * (b.ndim - 2), *b.shape[-2:]))
        jacobian = matmul(_entries(images).movedim(0, -2), rows.T).mT
        q = q_factor(damped := torch.cat([jacobian, damping.sqrt() * identity(jacobian)], -2))
        aimed = gram(q[..., : len(basis), :], (_entries(b) @ rows.T).unsqueeze(-1))
        z = torch.linalg.solve_triangular(gram(q, damped), aimed, upper=True).squeeze(-1)
        z = (z.to(b.dtype) @ basis.flatten(1)).view(b.shape)
        return z, torch.ones_like(damping, dtype=torch.bool)

    def _forward(self, change: Tensor) -> Tensor:
        root = self.weight**0.5
        generator, turn = _generators(change, 2 * root, 1)
        moved = reweighted(*self.outer, generator)[..., : self.p]
        return self._joined(moved, root, 1, reweighted(*self.inner, turn))

    def _adjoint(self, miss: Tensor) -> Tensor:
        root = self.weight**0.5
        generator, turn = _generators(miss, root, 1 / 2)
        moved = reweighted(self.outer[0], self.outer[1].conj(), generator)[..., : self.p]
        turned = reweighted(self.inner[0], self.inner[1].conj(), turn)
        return self._joined(moved, 2 * root, 2, turned)

    def _joined(self, moved: Tensor, top: float, bottom: float, turned: Tensor) -> Tensor:
        first = top * moved[..., : self.p, :] + (1 - 2 * self.weight) * turned
        return torch.cat([first, bottom * moved[..., self.p :, :]], -2)


def weighted(a: Tensor, factor: float) -> Tensor:
    """The velocity [factor · A; B] that is nearest to `a`. The factor √β makes it orthonormal."""
    p = a.shape[-1]
    return torch.cat([factor * skew(a[..., :p, :]), a[..., p:, :]], -2)


def _generators(a: Tensor, top: float, bottom: float) -> tuple[Tensor, Tensor]:
    """[top · A, −bottom · Bᴴ; bottom · B, 0], and A."""
    rows, p = a.shape[-2:]
    turn = skew(a[..., :p, :])
    columns = torch.cat([top * turn, 2 * bottom * a[..., p:, :]], -2)
    return skew(torch.nn.functional.pad(columns, (0, rows - p))), turn


def _entries(a: Tensor) -> Tensor:
    parts = torch.cat([a.real, a.imag], -1) if a.is_complex() else a
    return parts.reshape(*parts.shape[:-2], parts.shape[-2] * parts.shape[-1])


def _basis(like: Tensor) -> Tensor:
    """An orthonormal basis of the velocities, along the first axis."""
    rows, p = like.shape[-2:]
    axes = torch.eye(rows * p, dtype=like.dtype, device=like.device).view(-1, rows, p)
    below = [i for i in range(rows * p) if i // p > i % p]
    diagonal = [i * (p + 1) for i in range(p)]
    chosen = [axes[below], *([1j * axes[below + diagonal]] if like.is_complex() else [])]
    basis = weighted(torch.cat(chosen), 1)
    return basis / length(basis, 2, keepdim=True)
