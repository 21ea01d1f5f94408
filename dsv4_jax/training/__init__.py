"""Private: the losses, the optimizer, LoRA, and the data and loop of `dsv4 train`."""

__all__: list[str] = []
