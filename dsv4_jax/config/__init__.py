"""Private: the sizes of a model, and what they mean for each layer."""

__all__: list[str] = []
