"""`minimize`: one driver, and one file a method."""

from ._minimize import minimize
from .result import History, Result, Status

__all__ = ["History", "Result", "Status", "minimize"]
