"""Private: the folder of a `dsv4 train` run, from which it resumes. docs/training.md lists its files."""

__all__: list[str] = []
