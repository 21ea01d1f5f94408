"""`dsv4 train`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax import _checks, _device
from dsv4_jax.cli.options import (
    Backend,
    BackendName,
    Checkpoint,
    Coordinator,
    Layers,
    Mesh,
    Offload,
    Processes,
    ProcessId,
    config_of,
    mesh_of,
)
from dsv4_jax.model import Files
from dsv4_jax.planning.estimate import least_offload
from dsv4_jax.planning.job import Job
from dsv4_jax.runtime.offload import placement as offloading
from dsv4_jax.text import vocabulary as tokenizers
from dsv4_jax.text.chat import MARKERS
from dsv4_jax.training.data import documents, packing
from dsv4_jax.training.data.documents import Document
from dsv4_jax.training.recipe import MODES

_DEFAULT = dsv4.Recipe()


def _option(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


def train(
    data: Annotated[list[Path], typer.Argument(help="UTF-8 text files, folders of them, and .jsonl files.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The run's folder. The same command resumes it.")],
    include: Annotated[list[str] | None, _option("Data", "In folders, only files like this, such as '*.py'.")] = None,
    exclude: Annotated[list[str] | None, _option("Data", "In folders, no files or folders like this.")] = None,
    validation: Annotated[float, _option("Data", "The share of the texts to hold out.", min=0, max=0.5)] = 0.05,
    length: Annotated[int, _option("Data", "Tokens in a row.", min=2)] = 512,
    batch: Annotated[int, _option("Data", "Rows in a step.", min=1)] = 8,
    checkpoint: Checkpoint = None,
    config: Annotated[Path | None, _option("Model", "Train the model of this config.json from scratch.")] = None,
    preset: Annotated[str | None, _option("Model", "From scratch too: tiny (the default), flash or pro.")] = None,
    layers: Layers = None,
    mode: Annotated[str, _option("Model", "bfloat16, qat (with the release's rounding) or lora.")] = "qat",
    frozen_experts: Annotated[bool, _option("Model", "Keep the routed experts packed and untrained.")] = False,
    rank: Annotated[int, _option("Model", "Of the adapters.", min=1)] = 16,
    merge: Annotated[bool, _option("Model", "With lora, also export the model with the adapters merged.")] = False,
    backend: Backend = BackendName.AUTO,
    steps: Annotated[int, _option("Recipe", "In all.", min=1)] = _DEFAULT.steps,
    learning_rate: Annotated[float, _option("Recipe", "At its peak.")] = _DEFAULT.learning_rate,
    warmup: Annotated[float, _option("Recipe", "The share of the steps in which the rate rises.")] = _DEFAULT.warmup,
    decay: Annotated[float, _option("Recipe", "The share in which it falls to a tenth.")] = _DEFAULT.decay,
    weight_decay: Annotated[float, _option("Recipe", "Times the rate, each step.")] = _DEFAULT.weight_decay,
    accumulation: Annotated[int, _option("Recipe", "Run a step's rows in so many parts.", min=1)] = 1,
    remat: Annotated[bool, _option("Recipe", "Save memory by running each layer again.")] = True,
    dense_steps: Annotated[int, _option("Recipe", "First attend to all compressed rows for so long.", min=0)] = 0,
    indexer_warmup_steps: Annotated[int, _option("Recipe", "Then train the indexers alone.", min=0)] = 0,
    seed: Annotated[int, _option("Run", "For the weights and the order of the rows.", min=0, max=2**31 - 1)] = 0,
    validate_every: Annotated[int, _option("Run", "Steps.", min=1)] = 100,
    save_every: Annotated[int, _option("Run", "Steps.", min=1)] = 100,
    deterministic: Annotated[bool, _option("Run", "The same bits in every run on a GPU too. Slower.")] = False,
    mesh: Mesh = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    offload: Offload = None,
) -> None:
    """Train from scratch, fine-tune, or fit LoRA adapters; and export the result."""
    from dsv4_jax.training.folder import RunFolder  # Orbax takes a second to import.
    from dsv4_jax.training.loop import Loop, describe

    _checks.one_of("--mode", mode, MODES)
    sizes = config_of(checkpoint, config, preset, layers, default="tiny")
    recipe = dsv4.Recipe(
        steps=steps, learning_rate=learning_rate, warmup=warmup, decay=decay, weight_decay=weight_decay,
        accumulation=accumulation, remat=remat, dense_steps=dense_steps, indexer_warmup_steps=indexer_warmup_steps,
    )  # fmt: skip
    recipe._check_batch(batch)
    kept, held = documents.split(documents.read(data, include or (), exclude or ()), validation)

    if offload is None and mesh is None and offloading.apart():
        job = Job(sizes, {}, mode, batch, length, frozen_experts, rank, accumulation)
        if offload := least_offload(job, _device.free_memory()):
            print(f"To fit, {offload} layers keep their experts in host memory.", file=sys.stderr)
    options: dict[str, Any] = {"numerics": MODES[mode], "backend": backend, "frozen_experts": frozen_experts}
    options |= {"mesh": mesh_of(mesh, coordinator, processes, process_id), "offload": offload}
    if checkpoint is None:
        model = _from_scratch(sizes, kept, seed, options)
    else:
        model = dsv4.load(checkpoint, layers=layers, **options)
    _checks.integer("--length", length, 2, model.config.max_position_embeddings)
    if mode == "lora":
        model = dsv4.add_lora(model, rank, rngs=nnx.Rngs(seed))

    tokenizer = dsv4.Tokenizer(model)
    rows = [packing.pack(part, tokenizer, model.config._stop_tokens[:1], length) for part in (kept, held)]
    if not rows[0].mask.any():
        raise ValueError("the data leaves no token to predict")
    held_bytes = sum(len(document.text.encode()) for document in held)
    loop = Loop(rows[0], rows[1], held_bytes, batch, seed, validate_every, save_every, deterministic)
    print(f"{rows[0].mask.sum():,} tokens to train on, and {rows[1].mask.sum():,} held out.", file=sys.stderr)

    base = checkpoint and (str(Path(checkpoint).resolve()) if Path(checkpoint).is_dir() else checkpoint)
    settings = {"model": base, "config": model.config._to_json(), "mode": mode, "frozen_experts": frozen_experts}
    settings |= {"rank": rank, "batch": batch, "length": length, "seed": seed, "data": rows[0].digest()}
    settings |= {name: value for name, value in dataclasses.asdict(recipe).items() if name != "remat"}
    with RunFolder(out.expanduser(), settings, model.spec.mesh) as folder:
        model = loop.run(folder.resume(dsv4.TrainState.create(model, recipe)), folder).model
        for name, result in _export(model, folder.path, mode, merge, backend):
            if scores := loop.validate(result, accumulation):
                folder.log("result", steps, {"of": name} | scores)
                print(f"{name.capitalize()}: {describe(scores)}")


def _from_scratch(config: dsv4.Config, texts: list[Document], seed: int, options: dict[str, Any]) -> dsv4.Model:
    """With a tokenizer that is learnt from the texts."""
    chats = any(document.pieces for document in texts)
    _checks.integer("vocab_size, for a tokenizer of bytes,", config.vocab_size, tokenizers.BYTES + chats * len(MARKERS))
    model = dsv4.Model(dataclasses.replace(config, bos_token_id=0, eos_token_id=1), rngs=nnx.Rngs(seed), **options)
    files = tokenizers.learn((part for d in texts for part in (d.prompt or "", d.text)), config.vocab_size, chats)
    model._files = Files(tuple(files.items()))
    return model


def _export(model: dsv4.Model, out: Path, mode: str, merge: bool, backend: str) -> list[tuple[str, dsv4.Model]]:
    """Writes the result. Returns the models whose losses show what rounding to the release format costs."""
    if mode != "lora":
        dsv4.save(model, out / "model")
        print(f"Wrote {out / 'model'}")
        exported = dsv4.load(out / "model", backend=backend, mesh=model.spec.mesh)
        return [("trained", model)] * (mode != "qat") + [("exported", exported)]
    dsv4.save_lora(model, out / "adapters.safetensors")
    print(f"Wrote {out / 'adapters.safetensors'}. Merging rounds to FP8 again, which can lose part of the update.")
    merged = dsv4.merge_lora(model)
    if merge:
        dsv4.save(merged, out / "model")
        print(f"Wrote {out / 'model'}")
    return [("with adapters", model), ("merged", merged)]
