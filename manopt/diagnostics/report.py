"""What a check found."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .._html import table

_PER_DECADE = 4


@dataclass(frozen=True, eq=False)
class Slope:
    """The errors of a Taylor model at step lengths `steps`, and their slope on logarithmic axes.

    The slope is inf if the model is exact up to rounding, and NaN if values are not finite or
    rounding hides the model itself.
    """

    value: float
    expected: int
    steps: NDArray[np.float64] = field(repr=False)
    errors: NDArray[np.float64] = field(repr=False)

    @property
    def passed(self) -> bool:
        return self.value >= self.expected - 0.3


def measure_slope(
    error: Callable[[float], float], expected: int, noise: float, eps: float, signal: float = 0.0
) -> Slope:
    """The slope of `error` over the first decade of steps at which it stands clear of rounding.

    `signal` is the size of the model at a step of 1. If rounding hides even that, nothing is known.
    """
    steps = 10.0 ** (np.arange(_PER_DECADE * round(math.log10(eps)), 1) / _PER_DECADE)
    # Both ways, so that terms of odd and even order cannot cancel.
    errors = np.abs([[error(float(step)), error(float(-step))] for step in steps]).max(1)
    # Steps of a few roundings show how noisy the error really is.
    floor = 30 * max(noise, *errors[: _PER_DECADE + 1])
    value = math.inf if np.isfinite(errors[: len(errors) // 2]).all() else math.nan
    first = 1 + np.flatnonzero(errors <= floor).max(initial=-1)
    clear = first + np.flatnonzero(np.isfinite(errors[first:]))[: _PER_DECADE + 1]
    if len(clear) > 1:
        value = float(np.polyfit(np.log(steps[clear]), np.log(errors[clear]), 1)[0])
    if 0 < signal < 30 * floor:
        value = math.nan
    return Slope(value, expected, steps, errors)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The verdict of a check, which is also its truth value, and the evidence."""

    slopes: dict[str, Slope]
    #: Relative errors that should be no more than `tolerance`.
    residuals: dict[str, float]
    tolerance: float

    @property
    def failures(self) -> list[str]:
        """The names of the tests that failed."""
        return [name for name, slope in self.slopes.items() if not slope.passed] + [
            name for name, residual in self.residuals.items() if not residual <= self.tolerance
        ]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def slope(self) -> float:
        """The main slope: that of the gradient, the Hessian or the retraction."""
        return next((slope.value for slope in self.slopes.values()), math.nan)

    def __bool__(self) -> bool:
        return self.passed

    def _rows(self) -> list[tuple[str, str, str]]:
        found = {
            name: f"slope {s.value:.2f}, expected {s.expected}" for name, s in self.slopes.items()
        }
        found |= {name: f"error {residual:.1e}" for name, residual in self.residuals.items()}
        return [("FAILED" if name in self.failures else "ok", name, found[name]) for name in found]

    def __repr__(self) -> str:
        lines = [f"  {verdict:<6}  {name}: {text}" for verdict, name, text in self._rows()]
        return "\n".join([f"Report({'passed' if self.passed else 'FAILED'}", *lines, ")"])

    def _repr_html_(self) -> str:
        return table(f"Report: {'passed' if self.passed else 'FAILED'}", self._rows())
