"""What a checkpoint holds by its index and its headers, checked against its config."""

import dataclasses
import logging
import os
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp

from dsv4_jax import _checks
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path, Stored
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.config.config import Config
from dsv4_jax.layers.spec import Spec
from dsv4_jax.model import Model, abstract

_log = logging.getLogger("dsv4_jax")


@dataclasses.dataclass(frozen=True)
class Survey:
    model: Model
    """With shapes in place of arrays."""
    listing: dict[str, str]
    layout: dict[Path, Stored]

    @staticmethod
    def of(source: Source, whole: Config, spec: Spec) -> "Survey":
        """`whole` is the checkpoint's config, and that of `spec` may have fewer layers."""
        listing = _listing(source)
        config = _without_absent_drafter(spec.config, listing, source)
        model, layout = abstract(dataclasses.replace(spec, config=config)), names.layout(config)
        for path in names.UNUSED:
            if model.mtp and names.name_of(path) in listing:
                names.keep_unused(model, path, jax.ShapeDtypeStruct(layout[path].shape, layout[path].dtype))
            else:
                del layout[path]
        _check_names(listing, layout, whole, config)
        return Survey(model, listing, layout)

    def entries(self, source: Source) -> dict[Path, list[Entry]]:
        return _entries(source, self.listing, self.layout)


def _listing(source: Source) -> dict[str, str]:
    """The file of each tensor."""
    if index := source.find(shards.INDEX):
        listing = _checks.json_object(index).get("weight_map")
        if not isinstance(listing, dict) or not all(
            isinstance(file, str) and file == os.path.basename(file) for file in listing.values()
        ):
            raise ValueError(f"the weight_map of {index} must give each tensor a file in the same folder")
        return listing
    if header := source.header("model.safetensors"):
        return dict.fromkeys(header, "model.safetensors")
    raise FileNotFoundError(f"{source.name} has neither {shards.INDEX} nor model.safetensors")


def _without_absent_drafter(config: Config, listing: Collection[str], source: Source) -> Config:
    drafter = sum(name.startswith("mtp.") for name in listing)
    if config.dspark:
        _log.warning("Skipped the %d mtp.* tensors of %s: they are a DSpark drafter.", drafter, source.name)
    elif config.num_nextn_predict_layers and not drafter:
        _log.warning("%s has no mtp.* tensors, so the model has no MTP layer.", source.name)
        return dataclasses.replace(config, num_nextn_predict_layers=0)
    return config


def _check_names(listing: Collection[str], layout: dict[Path, Stored], whole: Config, config: Config) -> None:
    wanted = {name for stored in layout.values() for name in stored.names}

    def skipped(name: str) -> bool:
        if layer := re.match(r"layers\.(\d+)\.", name):
            return config.num_hidden_layers <= int(layer[1]) < whole.num_hidden_layers
        return name.startswith("mtp.") and not config.num_nextn_predict_layers

    unknown = sorted(name for name in listing if name not in wanted and not skipped(name))
    missing = sorted(wanted.difference(listing))
    faults = [
        f"{what} {found[0]}" + (f" and {len(found) - 1} more" if len(found) > 1 else "")
        for what, found in (("lacks the tensor", missing), ("has the unexpected tensor", unknown))
        if found
    ]
    if faults:
        hint = ". Only DeepSeek's release format is read, no conversion or requantization" * (len(faults) == 2)
        raise ValueError(f"the checkpoint disagrees with its config: it {', and '.join(faults)}{hint}")


def _entries(source: Source, listing: dict[str, str], layout: dict[Path, Stored]) -> dict[Path, list[Entry]]:
    headers = {}
    for name in sorted({listing[name] for stored in layout.values() for name in stored.names}):
        if (header := source.header(name)) is None:
            raise MissingShard(f"{source.name} lacks the shard {name}")
        headers[name] = header

    entries: dict[Path, list[Entry]] = {}
    for path, stored in layout.items():
        dtypes = [shards.SPELLED[stored.dtype]]
        if path[-1] == "scale" and layout.get((*path[:-1], "weight"), stored).dtype == jnp.float8_e4m3fn:
            dtypes = ["F8_E8M0", "F32"]
        for name in stored.names:
            if (entry := headers[listing[name]].get(name)) is None:
                raise ValueError(f"{listing[name]} lacks the tensor {name}, which the index puts there")
            if entry.dtype not in dtypes or entry.shape != stored.shape:
                raise ValueError(
                    f"the tensor {name} in {listing[name]} is {entry.dtype} {list(entry.shape)}, but the config "
                    f"calls for {' or '.join(dtypes)} {list(stored.shape)}"
                )
            entries.setdefault(path, []).append(entry)
            dtypes = [entry.dtype]  # A stack has one type.
    return entries


class MissingShard(FileNotFoundError, ValueError):
    """A missing path, and a bad checkpoint."""
