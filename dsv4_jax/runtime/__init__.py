"""Private: how the layers run: the forward pass, its attention metadata, and memory."""

__all__: list[str] = []
