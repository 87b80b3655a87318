"""Matrices of a fixed rank, held in factors."""

__all__: list[str] = []
