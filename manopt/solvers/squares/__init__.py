"""Sums of squares, by Levenberg–Marquardt in tangent coordinates."""

from ._entry import least_squares
from .residuals import Residuals
from .result import LeastSquaresResult

__all__ = ["LeastSquaresResult", "Residuals", "least_squares"]
