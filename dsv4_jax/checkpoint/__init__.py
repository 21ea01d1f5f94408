"""Private: DeepSeek's release format, in and out."""

__all__: list[str] = []
