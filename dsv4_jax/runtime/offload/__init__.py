"""Private: routed experts that live in host memory."""

__all__: list[str] = []
