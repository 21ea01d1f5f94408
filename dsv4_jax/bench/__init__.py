"""Private: the workloads behind `dsv4 bench`."""

__all__: list[str] = []
