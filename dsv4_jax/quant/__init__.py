"""Private: the number formats, and arrays packed in them."""

__all__: list[str] = []
