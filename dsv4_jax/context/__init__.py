"""Private: the context that a layer is handed, which hides from it how the batch is laid out and where it runs.

`block.py`, `attention.py` and `experts.py` are what the layers call. The package lies below `layers/`, since a module
that is called alone makes its own context.
"""

__all__: list[str] = []
