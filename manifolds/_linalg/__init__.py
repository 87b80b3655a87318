"""Linear algebra for the geometry: accurate, differentiable, and fast where it counts."""
