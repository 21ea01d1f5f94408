"""Private: the Flax modules. Users reach them as attributes of a `dsv4_jax.Model`."""

__all__: list[str] = []
