"""Private: Mosaic GPU kernels for Hopper. Arrays in, arrays out."""

__all__: list[str] = []
