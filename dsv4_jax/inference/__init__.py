"""Private: generation and scoring."""

__all__: list[str] = []
