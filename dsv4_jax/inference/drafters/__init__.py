"""Private: the drafters of speculative decoding. Each sees what a step kept, and proposes the tokens after that."""

__all__: list[str] = []
