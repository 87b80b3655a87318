"""Gradient clipping by the Riemannian norm."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._constraint import Constraint
from .._errors import NonFiniteError
from .._records import constraints_of
from .._shards import is_sharded, local, placed_like, whole
from .._sparse import touched_rows
from ..manifolds._inputs import working_dtype


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all gradients so that their Riemannian norm is at most `max_norm`; returns that norm.

    As `torch.nn.utils.clip_grad_norm_`, but the part of a gradient that points off its manifold,
    which moves nothing, does not count. `norm_type` combines the norms of constrained points and
    the entries of other gradients. If the norm is not finite, the gradients stay as they are.
    """
    if not max_norm >= 0 or not float(norm_type) > 0:
        raise ValueError(
            "max_norm must not be negative and norm_type must be positive, "
            f"got {max_norm} and {norm_type}"
        )
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.parameters()
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    pairs = [(weight, weight.grad) for weight in dict.fromkeys(given) if weight.grad is not None]
    if not pairs:
        return torch.tensor(0.0)
    constraints = constraints_of([weight for weight, _ in pairs])
    norms = [
        _norm(weight, grad, constraint, float(norm_type)).to(pairs[0][0].device)
        for (weight, grad), constraint in zip(pairs, constraints, strict=True)
    ]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise NonFiniteError(f"the norm of the gradients is {total.item()}, so none was clipped")
    factor = (max_norm / (total + 1e-6)).clamp_max(1).where(total < math.inf, 1)
    for _, grad in pairs:
        (local(grad) if is_sharded(grad) else grad).mul_(factor.to(grad.device))
    return total


def _norm(weight: Tensor, grad: Tensor, constraint: Constraint | None, order: float) -> Tensor:
    dtype, rows = working_dtype(weight.dtype), None
    if grad.layout == torch.strided:
        grad = placed_like(grad, weight)
    elif constraint is not None and (0 in constraint.axes or constraint.which):
        grad = grad.to_dense()
    else:
        rows, grad = touched_rows(grad)
    if constraint is not None:
        value = whole(weight) if rows is None else whole(weight)[rows]
        x, manifold = constraint.to_points(value.to(dtype)), constraint.manifold
        egrad = whole(grad).to(dtype)
        grad = manifold.norm(x, manifold.riemannian_gradient(x, constraint.arrange(egrad)))
        if free := [constraint.part(egrad, run) for run, own in constraint.runs() if own is None]:
            grad = torch.cat([a.abs().flatten() for a in (grad, *free)])
    if order == math.inf:  # torch has no largest entry for a shard that is empty.
        grad = whole(grad)
    return whole(torch.linalg.vector_norm(grad.to(dtype), order if grad.numel() else 2))
