"""Private: how a port is checked against an op's golden. The ops themselves are in `analysis/goldens`."""

__all__: list[str] = []
