"""Matrices of a fixed rank, kept in factors."""
