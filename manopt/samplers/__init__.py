"""Markov chain Monte Carlo on manifolds."""

from ._sample import sample
from .result import SampleResult

__all__ = ["SampleResult", "sample"]
