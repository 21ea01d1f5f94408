"""Private: the mesh, where each array lies on it, and what a device exchanges with the others."""

__all__: list[str] = []
