"""The measurements behind the Newton test: a model of the cost, its noise, and what they show."""

from ._boundary import near_boundary, to_the_floor
from ._doubts import Doubts
from ._estimate import DEPTH, Assessment, Effort, Estimate, is_dense
from ._judgement import CONTRACTION, Judgement, successes
from ._noise import CLEAR

__all__ = [
    "CLEAR",
    "CONTRACTION",
    "DEPTH",
    "Assessment",
    "Doubts",
    "Effort",
    "Estimate",
    "Judgement",
    "is_dense",
    "near_boundary",
    "successes",
    "to_the_floor",
]
