"""Private: the memory that a job takes on each GPU, with nothing allocated."""

__all__: list[str] = []
