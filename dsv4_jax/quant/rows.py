"""Tables of rows, plain, packed or paged, that are read and written by row number.

Row -1 reads as zeros and is never written.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt8

from dsv4_jax.quant.formats import Format, Packed, dequantize, quantize


def gather(table: Shaped[Array, "n ..."], index: Int[Array, "..."], fill: float = 0) -> Shaped[Array, "..."]:
    return table.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def scatter(table: Shaped[Array, "n ..."], index: Int[Array, " m"], rows: Shaped[Array, "m ..."]) -> Array:
    return table.at[index].set(rows, mode="drop", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """Rows whose leading dims are packed, if there is a format, and whose other dims are plain."""

    codes: Shaped[Array, "n packed"] | None
    scales: UInt8[Array, "n blocks"] | None
    """Padded to whole 32-bit words."""
    plain: Float[Array, "n plain"] | None
    format: Format | None = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(rows: Float[Array, "n d"], format: Format | None = None, plain: int = 0) -> "Store":
        """Packs all but the last `plain` dims. Loses nothing of rows that are rounded to `format` already."""
        if format is None:
            return Store(None, None, rows, None, rows.dtype)
        split = rows.shape[1] - plain
        packed = quantize(jax.lax.stop_gradient(rows[:, :split]), format)
        scales = jnp.pad(packed.scales, ((0, 0), (0, -packed.scales.shape[1] % 4)))
        return Store(packed.codes, scales, rows[:, split:] if plain else None, format, rows.dtype)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def put(self, index: Int[Array, " m"], rows: Float[Array, "m d"]) -> "Store":
        new = Store.of(rows, self.format, 0 if self.plain is None else self.plain.shape[1])
        return jax.tree.map(lambda table, part: scatter(table, index, part), self, new)

    def take(self, index: Int[Array, "..."]) -> Float[Array, "... d"]:
        parts = [] if self.plain is None else [gather(self.plain, index)]
        if self.format and self.codes is not None and self.scales is not None:
            blocks = -(-self.codes.shape[1] * 8 // self.format.bits // self.format.block[0])
            packed = Packed(gather(self.codes, index), gather(self.scales, index)[..., :blocks], self.format)
            parts.insert(0, dequantize(packed, self.dtype))
        return jnp.concatenate(parts, axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    """A view of a store: row i is row `i % page` of page `table[i // page]`."""

    store: Store
    table: Int[Array, " pages"]
    page: int = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return len(self.table) * self.page


def slots(table: Int[Array, " pages"], page: int, index: Int[Array, "..."]) -> Int[Array, "..."]:
    """Where rows of a paged view lie in its store."""
    start = gather(table, index // page, -1) * page
    return jnp.where(start < 0, -1, start + index % page)


Rows = Float[Array, "n d"] | Paged


def take(rows: Rows, index: Int[Array, "..."]) -> Float[Array, "... d"]:
    if isinstance(rows, Paged):
        return rows.store.take(slots(rows.table, rows.page, index))
    return gather(rows, index)


def whole(rows: Rows) -> Float[Array, "n d"]:
    return take(rows, jnp.arange(len(rows))) if isinstance(rows, Paged) else rows


def take_either(new: Float[Array, "t d"], carried: Store | None, index: Int[Array, "..."]) -> Float[Array, "... d"]:
    """Rows of `new` followed by `carried`, without joining the two."""
    rows = gather(new, index)
    if carried is None:
        return rows
    return jnp.where(index[..., None] < len(new), rows, carried.take(index - len(new)))
