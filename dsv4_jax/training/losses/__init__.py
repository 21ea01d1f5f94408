"""Private: the losses."""

__all__: list[str] = []
