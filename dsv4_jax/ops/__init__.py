"""Private: a file an op, with its golden, the rule that picks its kernel, and its gradient."""

__all__: list[str] = []
