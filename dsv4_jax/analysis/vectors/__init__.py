"""Private: test vectors, which are an op's inputs, results and gradients in files, for ports that run elsewhere."""

__all__: list[str] = []
