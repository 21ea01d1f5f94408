"""Private: what generation keeps between calls."""

__all__: list[str] = []
