"""Private: from files to rows of tokens."""

__all__: list[str] = []
