"""Two models of the space of constant negative curvature."""

__all__: list[str] = []
