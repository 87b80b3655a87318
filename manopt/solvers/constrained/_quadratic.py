"""Small quadratic programmes, solved on the host. The first axis of every array counts problems."""

import numpy as np

from .._arrays import Array, every, some

# A Gram matrix of unit vectors counts as singular below this, a margin above float64's rounding.
SINGULAR = 1e-13
# The least curvature across the active constraints, as a share of the greatest. With less, their
# gradients would be nearly parallel in the metric of the inverse.
_ACROSS = 1e-3
# A positive curvature stands down to this share of the least that others are given, so that a
# convex quadratic programme takes one step.
_TRUSTED = 1e-2


def times(matrix: Array, vector: Array) -> Array:
    product: Array = (matrix @ vector[..., None])[..., 0]
    return product


def transposed(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def top(rows: Array) -> Array:
    """The greatest magnitude in each row, or zero if it is empty."""
    most: Array = np.maximum.reduce(abs(rows), -1, keepdims=True, initial=0)
    return most


def total(rows: Array) -> Array:
    summed: Array = np.add.reduce(rows, -1, keepdims=True)
    return summed


def positive_inverse(hessian: Array, normals: Array, least: Array) -> Array:
    """The inverse of a positive definite matrix that is as like the Hessian as may be.

    The Hessian of a Lagrangian need only be positive along the active constraints, whose unit
    `normals` are given. So that block and its Schur complement are treated apart: the second does
    not enter a step that keeps those constraints. Eigenvalues become their sizes, and `least` at
    the least.
    """
    spans, axes = np.linalg.eigh(transposed(normals) @ normals)
    along = spans <= SINGULAR * spans[:, -1:]
    turned = transposed(axes) @ hessian @ axes
    first = _block_inverse(turned, along, least)
    rest = np.eye(hessian.shape[-1]) - first @ turned
    least = np.maximum(least, _ACROSS * top(hessian.reshape(len(hessian), -1)))
    second = _block_inverse(turned @ rest, ~along, least)
    inverse: Array = axes @ (first + rest @ second @ transposed(rest)) @ transposed(axes)
    return inverse


def _block_inverse(matrix: Array, kept: Array, least: Array) -> Array:
    if not some(kept):
        return np.zeros_like(matrix)
    block = kept[:, None] & kept[..., None]
    values, vectors = np.linalg.eigh(matrix * block)
    values = np.where(values > _TRUSTED * least, values, np.maximum(abs(values), least))
    values = np.maximum(values, SINGULAR * values.max(-1, keepdims=True))
    inverse: Array = vectors / values[:, None] @ transposed(vectors) * block
    return inverse


class Programme:
    """The least of rᵀd + dᵀBd/2 with c + Jd zero where `equal`, and at most zero elsewhere.

    It is solved through its dual, which has only bounds, by the active-set method of Lawson and
    Hanson (1974). The dual is damped around the multipliers that it starts from, as in stabilised
    SQP (Wright, 1998), so that constraints may be redundant.
    """

    def __init__(self, inverse: Array, gradient: Array, jacobian: Array, equal: Array) -> None:
        self.inverse, self.gradient, self.jacobian, self.equal = inverse, gradient, jacobian, equal
        self.moves = inverse @ transposed(jacobian)
        gram = jacobian @ self.moves
        diagonal = gram.diagonal(0, 1, 2)
        self.usable = diagonal > 0
        self.units = np.sqrt(np.where(self.usable, diagonal, 1))
        self.identity, self.damping = np.eye(len(equal[0])), SINGULAR * len(equal[0])
        self.gram = gram / self.units[:, None] / self.units[..., None]
        self.gram += self.damping * self.identity

    def solve(self, values: Array, start: Array, softness: float = 0) -> tuple[Array, Array]:
        """The step and the multipliers. With `softness`, constraints may stay broken."""
        equal, units, size = self.equal, self.units, values.shape[-1]
        matrix, start = (
            self.gram + softness * self.identity if softness else self.gram,
            start * self.usable,
        )
        step = -times(self.inverse, self.gradient + times(transposed(self.jacobian), start))
        broken = slopes = (values + times(self.jacobian, step)) / units * self.usable
        y, shift = start * units, np.zeros_like(start)
        active = equal | (y > 0) | (values > 0)
        for _ in range(10 + 4 * size):
            change = self._solve_for(active, matrix, slopes)
            leaving = active & ~equal & (y + change < 0)
            shares = np.where(leaving, -y / change, 1)
            share = shares.min(-1, keepdims=True, initial=1)
            active = active & ~(leaving & (shares <= share))
            y, shift = (y + share * change) * active, shift + share * change
            slopes = broken - times(matrix, shift)
            rounding = SINGULAR * (abs(broken) + top(shift))
            settled = ~(share < 1)
            entering = settled & ~active & (slopes > rounding)
            if every(settled) and not some(entering):
                break
            active = active | entering
        # One step of iterative refinement takes out what the damping has left of the violation.
        change = self._solve_for(active, matrix, slopes + self.damping * shift)
        y, shift = y + change, shift + change
        return step - times(self.moves, shift / units), np.where(equal | (y > 0), y, 0) / units

    def refit(self, gradient: Array, multipliers: Array) -> Array:
        """The multipliers of the same active constraints that best cancel another gradient."""
        residual = gradient + times(transposed(self.jacobian), multipliers)
        slopes = times(transposed(self.moves), residual) / self.units
        active = (self.equal | (multipliers > 0)) & self.usable
        y = multipliers - self._solve_for(active, self.gram, slopes) / self.units
        return np.where(self.equal | (y > 0), y, 0)

    def _solve_for(self, active: Array, matrix: Array, b: Array) -> Array:
        block = np.where(active[:, None] & active[..., None], matrix, self.identity)
        return np.linalg.solve(block, (b * active)[..., None])[..., 0]
