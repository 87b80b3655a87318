"""Stepping a learned curvature together with the points that depend on it.

The manifold of curvature −c is that of curvature −1, shrunk by √c. So the free variables are log c
and √c·x: the points are scaled whenever c moves, and the gradient of log c counts that scaling.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._constraint import Constraint
from .._masters import reconciled
from .._records import under_curvatures
from .._sparse import touched_rows
from .._weights import nearest_stored
from ..manifolds import Euclidean
from ..manifolds._inputs import working_dtype
from ..manifolds._linalg.products import widen
from ._member import Member


class _LogCurvature(Euclidean, reference=True):
    """The values of log c under which the squares of all points in range fit into float32."""

    def __repr__(self) -> str:
        return "a learned Curvature"

    def _defect(self, x: Tensor) -> Tensor:
        return torch.where(x.abs() <= 50, 0.0, torch.inf)

    def _limit(self, dtype: torch.dtype) -> str:
        return "log c must be between −50 and 50"


LOG_CURVATURE = Constraint(_LogCurvature(), 0)


@contextlib.contextmanager
def following(
    curvatures: dict[Tensor, list[Member]], stepped: list[Member], state: dict[Tensor, Any]
) -> Iterator[None]:
    """A context for one step of the members `stepped`."""
    for points in curvatures.values():
        c: Any = points and points[0].layout.curvature
        if points and not isinstance(c.log_c, torch.nn.Parameter):
            raise ValueError(
                f"the Curvature of {points[0].name} holds a plain tensor in place of its "
                "parameter, so it cannot be trained together with those points"
            )
    moving = {c: points for c, points in curvatures.items() if c.grad is not None}
    for log_c, points in moving.items():
        _require_together(log_c, points, stepped)
    before: dict[Tensor, Any] = {log_c: (log_c.detach().clone(), log_c.grad) for log_c in moving}
    try:
        for log_c, points in moving.items():
            outward = torch.stack([_outward(member.weight).to(log_c) for member in points])
            log_c.grad = -outward.sum() / 2 + before[log_c][1]
        yield
    finally:
        for log_c, (old, grad) in before.items():
            log_c.grad = grad
            for member in moving[log_c]:
                _rescale(
                    member,
                    state.get(member.weight, {}).get("master"),
                    ((widen(old) - widen(log_c)) / 2).exp(),
                )


def _require_together(log_c: Tensor, points: list[Member], stepped: list[Member]) -> None:
    if not any(member.weight is log_c for member in stepped):
        raise ValueError(
            f"the Curvature of {points[0].name} is learned, so this optimizer must have its "
            "parameter too, to move both together; or freeze it with requires_grad_(False)"
        )
    if log_c.dtype == torch.float16:  # The sum over all points would overflow a scaled gradient.
        raise TypeError("a learned Curvature cannot be float16; call its float() after half()")
    known = {id(member.weight) for member in points}
    for own, weight, found in under_curvatures():
        if own is log_c and id(weight) not in known:
            raise ValueError(
                f"{found.name} shares a learned Curvature, so this optimizer must have it too; "
                "or freeze the Curvature with requires_grad_(False)"
            )
    for member in points:
        if not member.weight.requires_grad:
            raise ValueError(f"{member.name} is frozen, so its Curvature must be frozen too")


def _outward(weight: Tensor) -> Tensor:
    """The derivative of the loss by the logarithm of a common factor of all points."""
    grad = weight.grad
    if grad is None:
        return weight.new_zeros(())
    if grad.layout != torch.strided:
        rows, grad = touched_rows(grad)
        weight = weight[rows]
    return (widen(grad) * weight).sum()


def _rescale(member: Member, master: Tensor | None, factor: Tensor) -> None:
    weight = member.weight
    value = weight.to(working_dtype(weight.dtype)) if master is None else reconciled(master, weight)
    factor = factor.to(value.device)
    # A step that was refused changes nothing, not even a weight that is off its manifold.
    moved = nearest_stored(member.layout.manifold, value * factor, weight.dtype)
    scaled = torch.where(factor == 1, value, moved)
    weight.copy_(scaled)
    if master is not None:
        master.copy_(scaled)
