"""The least eigenvalue of each in a batch of operators, by the method of Lanczos."""

from collections.abc import Callable

import torch
from torch import Tensor

from .factorisations import eigh

# About the chance that a random start hides a negative eigenvalue.
_RISK = 1e-5


def least_eigenpair(
    operator: Callable[[Tensor], Tensor],
    start: Tensor,
    inner: Callable[[Tensor, Tensor], Tensor],
    dim: int,
    slack: float,
) -> tuple[Tensor, Tensor]:
    """The least Ritz value and its unit vector, refined until it is clear if any is below −`slack`.

    The operator is self-adjoint for `inner` on a space of dimension `dim`, and `inner` gives one
    value a problem. With the off-diagonal β and Ritz values θ > −slack, the unit vector `start` has
    a part of at most Πβ / Π(θ + slack) along the eigenvectors below −slack; a random one would have
    about 1/√dim. A problem whose start is zero gets zeros, and one that meets NaN gets NaN.
    """
    length = inner(start, start).sqrt()
    axes = (..., *[None] * (start.ndim - length.ndim))
    value, vector, done = torch.zeros_like(length), torch.zeros_like(start), length == 0
    basis = (start / torch.where(done, 1, length)[axes]).unsqueeze(0)
    alphas, betas = [], []
    while not done.all():
        image = operator(basis[-1])
        alphas.append(inner(basis[-1], image))
        for _ in range(2):  # Gram–Schmidt keeps orthogonality only if it is repeated.
            image = image - (inner(basis, image)[axes] * basis).sum(0)
        betas.append(inner(image, image).sqrt())
        alpha, beta = torch.stack(alphas, -1), torch.stack(betas, -1)
        lower = alpha.diag_embed() + beta[..., :-1].diag_embed(-1)
        values, vectors = eigh(lower.nan_to_num(0, 0, 0))
        least, weights = values[..., 0] + 0 * betas[-1], vectors[..., 0].movedim(-1, 0)
        value = torch.where(done, value, least)
        vector = torch.where(done[axes], vector, (weights[axes] * basis).sum(0))
        hidden = (beta / (values + slack)).prod(-1) * dim**0.5
        residual = betas[-1] * weights[-1].abs()
        clear = torch.where(least > -slack, hidden <= _RISK, residual <= -least / 10)
        done = done | clear | least.isnan() | (len(basis) == dim)
        basis = torch.cat([basis, torch.where(done[axes], 0, image / betas[-1][axes])[None]])
    return value, vector
