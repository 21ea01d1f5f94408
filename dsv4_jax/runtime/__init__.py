"""Private: how the layers run. `forward.py` has the forward pass, and the rest serves it."""

__all__: list[str] = []
