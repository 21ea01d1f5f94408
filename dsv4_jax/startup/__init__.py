"""Private: what spares a later process the work of an earlier one. It stores compiled and lowered programs on disk."""

__all__: list[str] = []
