"""Positive numbers and matrices, and the linear spaces that they lie in."""

__all__: list[str] = []
