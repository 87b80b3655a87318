"""Manifolds whose points are matrices with orthonormal columns."""
