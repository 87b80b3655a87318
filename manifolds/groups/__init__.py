"""Matrix groups."""

__all__: list[str] = []
