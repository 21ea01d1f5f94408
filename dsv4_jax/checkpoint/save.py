"""Writes a model in DeepSeek's release format."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Array

from dsv4_jax.checkpoint import names, shards
from dsv4_jax.layers.linear import stored_scales
from dsv4_jax.model import Model
from dsv4_jax.parallel.processes import on_host, writing
from dsv4_jax.quant.formats import quantize
from dsv4_jax.text.tokenizer import files_of


def save(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes the shards, the index, the config and the tokenizer. Weights that are not packed are quantized.

    A checkpoint already in `folder` is replaced only once the new one is whole. Other files there are kept.
    """
    if not isinstance(model, Model):
        raise ValueError(f"save takes a Model, got {type(model).__name__}")
    if any("lora" in path for path, _ in names.variables(model)):
        raise ValueError("the release format has no place for LoRA adapters: use save_lora, or merge_lora first")
    layout, values = names.layout(model.config), dict(names.variables(model))
    weights = {path for path in layout if path[-1] != "scale" and path not in names.UNUSED}
    for path in sorted((weights - values.keys()) | (values.keys() - layout.keys()), key=str)[:1]:
        raise ValueError(f"the release format has no place for a module of your own: see {names.name_of(path)}")
    groups: dict[tuple[int, int], list[names.Path]] = {}
    for path in values:
        rank = {"embed": 0, "layers": 1, "mtp": 3}.get(path[0], 2)
        groups.setdefault((rank, path[1] if rank % 2 else 0), []).append(path)

    with contextlib.ExitStack() as stack:
        with writing(model.spec.mesh) as here:
            staging = stack.enter_context(_staged(Path(folder).expanduser().resolve())) if here else None
        weight_map, total = {}, 0
        for number, (_, paths) in enumerate(sorted(groups.items()), 1):
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors"
            arrays = dict(pair for path in paths for pair in _stored(model, path, values[path].get_value()))
            written, size = _write_shard(staging and staging / file, arrays, layout)
            weight_map |= dict.fromkeys(written, file)
            total += size
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        texts = {shards.INDEX: json.dumps(index, indent=2) + "\n", "config.json": model.config._to_json()}
        with writing(model.spec.mesh), stack.pop_all():
            for name, content in (files_of(model) | {name: text.encode() for name, text in texts.items()}).items():
                if staging:
                    (staging / name).write_bytes(content)


def _stored(model: Model, path: names.Path, value: Array) -> list[tuple[names.Path, Array]]:
    linear = names.linear_of(model, path)
    if linear is None or linear.spec.numerics.packed:
        return [(path, value)]
    if not np.isfinite(abs(value).max()):  # FP4 has no NaN, and would hide it.
        raise ValueError(f"{names.name_of(path).format('*')} is not finite, and cannot be quantized")
    packed = quantize(value, linear.format)
    return [(path, packed.codes), ((*path[:-1], "scale"), stored_scales(model.config, packed.scales))]


def _write_shard(
    file: Path | None, arrays: dict[names.Path, Array], layout: dict[names.Path, names.Stored]
) -> tuple[list[str], int]:
    # Scales keep the type that they were loaded in.
    dtypes = {path: array.dtype if path[-1] == "scale" else layout[path].dtype for path, array in arrays.items()}
    paths = sorted(arrays, key=lambda path: -dtypes[path].itemsize)  # Keeps every tensor aligned.
    for path in paths:
        stored = layout[path]
        if arrays[path].shape != (len(stored.names),) * names.is_stack(path) + stored.shape:
            raise ValueError(f"{names.name_of(path).format('*')} does not have the shape that the config gives")
    tensors = {name: (layout[path].shape, dtypes[path]) for path in paths for name in layout[path].names}
    data = (on_host(arrays[path]).astype(dtypes[path], copy=False) for path in paths)
    # A process that does not write still sends its share.
    return list(tensors), shards.write(file, tensors, data) if file else sum(x.nbytes for x in data)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """An empty folder whose files take their place in `folder` if all goes well."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A folder with no checkpoint in it may be a mount point or the working directory: fill it where it is.
    in_place = folder.exists() and not any(folder.glob("model*.safetensors*"))
    work = Path(tempfile.mkdtemp(prefix=f".{folder.name}.saving-", dir=folder if in_place else folder.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        if in_place:
            for file in sorted(new.iterdir(), key=lambda file: file.name == shards.INDEX):
                file.replace(folder / file.name)
        else:
            if folder.exists():
                _link_other_files(folder, new)
                folder.rename(old)
            new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(work)


def _link_other_files(folder: Path, new: Path) -> None:
    replaced = {file.name for file in (*new.iterdir(), *folder.glob("model-*-of-*.safetensors"))}
    replaced.add("model.safetensors")
    shutil.copytree(
        folder,
        new,
        symlinks=True,
        ignore=lambda parent, _: replaced if Path(parent) == folder else (),
        copy_function=os.link,
        dirs_exist_ok=True,
    )
