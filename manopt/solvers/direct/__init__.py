"""Solvers that use the cost alone."""
