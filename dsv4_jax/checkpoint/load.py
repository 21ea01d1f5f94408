"""Loads a folder in DeepSeek's release format."""

import concurrent.futures
import functools
import math
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dsv4_jax import _device
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.checkpoint.survey import Survey
from dsv4_jax.model import Files, Model, log_approximations, make_spec, plan_offload
from dsv4_jax.parallel.mesh import spec_of
from dsv4_jax.quant.formats import Packed, dequantize
from dsv4_jax.runtime.offload import placement as offloading

_THREADS, _PIECE = 8, 1 << 24
_SMALL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)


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
    offload: int | None = None,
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
    survey = Survey.of(source, whole, spec)
    model = survey.model
    if source.folder is None:
        offload = plan_offload(model, offload)  # Before the download.
    entries = survey.entries(source)
    on_host = offloading.spread_evenly(model.spec, plan_offload(model, offload))
    files = {name: source.find(name) for name in _SMALL_FILES}
    model._files = Files(tuple((name, file.read_bytes()) for name, file in files.items() if file))
    log_approximations(model.config)
    blocks = [*model.layers, *model.mtp]
    _fill(model, entries, {id(own) for i in on_host for own in offloading.codes(blocks[i])})
    return model


def _fill(model: Model, entries: dict[Path, list[Entry]], on_host: set[int]) -> None:
    """Each thread reads one variable at a time, and only what this process's devices hold of it.

    `on_host` has the ids of the variables that stay there.
    """
    mesh, device = model.spec.mesh, _device.default_device()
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
                with jax.default_device(device):  # The caller's holds for its own thread alone.
                    if id(variables.get(path)) in on_host:
                        value = offloading.to_host(share(path, (slice(None),) * 2))
                    else:
                        value = _in_pieces(functools.partial(share, path), shape, entries[path][0].dtype)
            progress.advance(task, sum(entry.size for entry in entries[path]))
            return value.block_until_ready()

        variables = dict(names.variables(model))
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            for (path, variable), value in zip(variables.items(), pool.map(read, variables), strict=True):
                dtype, linear = variable.get_value().dtype, names.linear_of(model, path)
                if linear is None:
                    value = value.astype(dtype)
                elif not linear.spec.numerics.packed:
                    value = dequantize(Packed(value, read((*path[:-1], "scale")), linear.format), dtype)
                variable.set_value(jax.device_put(value, sharding_of(path, value.shape)) if mesh else value)


def _in_pieces(read: Callable[[tuple[slice, ...]], np.ndarray], shape: tuple[int, ...], stored: str) -> Array:
    """An array on the device, through small buffers that are used again: fresh host pages are slower than the files."""
    dtype = shards.DTYPES[stored]
    step = max(_PIECE // (math.prod(shape[1:]) * dtype.itemsize), 1)
    if step >= shape[0]:
        return jax.device_put(read((slice(None),) * 2))
    bits = np.dtype(f"i{dtype.itemsize}")  # On a CPU, XLA would widen all of an FP8 array for each piece.
    whole = jnp.zeros(shape, jax.dtypes.canonicalize_dtype(bits))
    for start in range(0, shape[0], step):
        start = min(start, shape[0] - step)  # One shape, so one compilation.
        piece = read((slice(start, start + step), slice(None)))
        whole = _written(whole, piece.view(bits), start).block_until_ready()
    return whole if dtype == bits else jax.lax.bitcast_convert_type(whole, dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _written(whole: Array, piece: np.ndarray, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece, start, 0)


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
