"""Loads a folder in DeepSeek's release format."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dsv4_jax import _checks
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path, Stored
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.config import Config
from dsv4_jax.formats.blocks import Packed, dequantize
from dsv4_jax.model.model import Files, Model, abstract, check_fits, log_approximations, make_spec
from dsv4_jax.sharding.mesh import spec_of

_SMALL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)
_log = logging.getLogger("dsv4_jax")


def load(
    folder_or_hub_id: str | os.PathLike[str],
    numerics: str = "release",
    backend: str = "auto",
    mesh: jax.sharding.Mesh | None = None,
    *,
    layers: int | None = None,
    frozen_experts: bool = False,
    index_format: str | None = None,
    index_topk_freq: int | None = None,
) -> Model:
    """Loads a Flash, Pro or -Base checkpoint as it was released. See `Model` for the options.

    With `layers`, only the first so many are read, or downloaded, and no MTP layer. `index_topk_freq` overrides
    the config's index reuse: one in so many indexers runs, so 1 turns it off.
    Every header is checked against the config before any weight is read.
    """
    source = Source(folder_or_hub_id)
    whole = source.config()._with_index_topk_freq(index_topk_freq)
    wanted = whole if layers is None else whole.first_layers(layers)
    spec = make_spec(wanted, numerics, backend, mesh, frozen_experts, index_format)
    listing = _listing(source)
    config = _without_absent_drafter(spec.config, listing, source)
    model, layout = abstract(dataclasses.replace(spec, config=config)), names.layout(config)
    for path in names.UNUSED:
        if model.mtp and names.name_of(path) in listing:
            names.keep_unused(model, path, jax.ShapeDtypeStruct(layout[path].shape, layout[path].dtype))
        else:
            del layout[path]

    _check_names(listing, layout, whole, config)
    if source.folder is None:
        check_fits(model)  # Before the download.
    entries = _entries(source, listing, layout)
    check_fits(model)
    files = {name: source.find(name) for name in _SMALL_FILES}
    model._files = Files(tuple((name, file.read_bytes()) for name, file in files.items() if file))
    log_approximations(config)
    _fill(model, entries)
    return model


def _listing(source: Source) -> dict[str, str]:
    """The file of each tensor."""
    if index := source.find(shards.INDEX):
        listing = _checks.json_object(index).get("weight_map")
        if not isinstance(listing, dict) or not all(
            isinstance(file, str) and file == os.path.basename(file) for file in listing.values()
        ):
            raise ValueError(f"the weight_map of {index} must give each tensor a file in the same folder")
        return listing
    if file := source.find("model.safetensors"):
        return dict.fromkeys(shards.read_header(file), file.name)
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
        if (file := source.find(name)) is None:
            raise MissingShard(f"{source.name} lacks the shard {name}")
        headers[name] = shards.read_header(file)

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


def _fill(model: Model, entries: dict[Path, list[Entry]]) -> None:
    """One variable is in host memory at a time, and only what this process's devices hold of it."""
    mesh = model.spec.mesh
    columns = "Loading", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=sum(entry.size for stack in entries.values() for entry in stack))

        def share(path: Path, index: tuple[slice, ...]) -> np.ndarray:
            stacked = names.is_stack(path)
            stack = shards.read(entries[path][index[0] if stacked else slice(None)], index[stacked])
            _check_values(model, path, stack, stacked and (index[0].start or 0))
            return stack if stacked else stack[0]

        def sharding_of(path: Path, shape: tuple[int, ...]) -> NamedSharding | None:
            return mesh and NamedSharding(mesh, spec_of(".".join(map(str, path)), shape, mesh.shape))

        def read(path: Path) -> Array:
            shape = (len(entries[path]),) * names.is_stack(path) + entries[path][0].shape
            if sharding := sharding_of(path, shape):
                own = functools.cache(functools.partial(share, path))  # Devices with the same share read it once.
                value = jax.make_array_from_callback(shape, sharding, own)
            else:
                value = jax.device_put(share(path, (slice(None),) * 2))
            progress.advance(task, sum(entry.size for entry in entries[path]))
            return value.block_until_ready()

        for path, variable in names.variables(model):
            value, dtype, linear = read(path), variable.get_value().dtype, names.linear_of(model, path)
            if linear is None:
                value = value.astype(dtype)
            elif not linear.spec.numerics.packed:
                value = dequantize(Packed(value, read((*path[:-1], "scale")), linear.format), dtype)
            variable.set_value(jax.device_put(value, sharding_of(path, value.shape)) if mesh else value)


def _check_values(model: Model, path: Path, stack: np.ndarray, first: int) -> None:
    """What a header cannot show, and would otherwise give plausible nonsense."""
    if path[-1] == "tid2eid":
        wrong, rule = (
            (stack < 0) | (stack >= model.config.n_routed_experts),
            "names experts that do not exist",
        )
    elif path[-1] == "scale" and stack.dtype == np.float32 and names.linear_of(model, path):
        wrong, rule = stack.view(np.uint32) & 0x807FFFFF != 0, "has scales that are not powers of two"
    else:
        return
    if wrong.any():
        raise ValueError(f"the tensor {names.name_of(path).format(first + np.argwhere(wrong)[0, 0])} {rule}")
