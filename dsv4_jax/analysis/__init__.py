"""Private: looking inside a model, and comparing results."""

__all__: list[str] = []
