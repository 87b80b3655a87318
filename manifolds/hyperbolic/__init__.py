"""Hyperbolic space, in two models."""
