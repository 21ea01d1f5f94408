"""Loads a checkpoint."""

import dataclasses
import os

import jax

from dsv4_jax import _checks
from dsv4_jax.checkpoint import files, names, transfer
from dsv4_jax.checkpoint.dspark import DrafterOrigin
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.checkpoint.survey import Survey, has_packed_experts
from dsv4_jax.config import spellings
from dsv4_jax.config.config import Config
from dsv4_jax.model import Files, Model, layers_to_offload
from dsv4_jax.quant.numerics import MODES
from dsv4_jax.runtime.model_spec import log_approximations, make_spec
from dsv4_jax.runtime.offload import placement


@dataclasses.dataclass(frozen=True)
class LoadedFiles(Files):
    """A checkpoint's small files, and what else of it `save` must write although the model does not use it."""

    stored_config: Config | None = None
    """The config before `index_topk_freq` overrode it, if it did."""
    drafter: DrafterOrigin | None = None


def load(
    folder_or_hub_id: str | os.PathLike[str],
    numerics: str | None = None,
    backend: str = "auto",
    mesh: jax.sharding.Mesh | None = None,
    *,
    layers: int | None = None,
    frozen_experts: bool = False,
    index_format: str | None = None,
    index_topk_freq: int | None = None,
    offload: int | None = None,
    revision: str | None = None,
) -> Model:
    """Loads a release of Flash, Pro or their -Base variants, or a folder that `save` or transformers wrote.

    Every header is checked against the config before any weight is read or downloaded. Loading never rounds a weight
    to FP8 or FP4: what the checkpoint has unpacked stays unpacked, in any numerics, until `pack` is called.

    Args:
        folder_or_hub_id: a folder, a hub id such as "owner/name", or "demo".
        numerics: as for `Model`. The default is what `save` recorded in the checkpoint, and otherwise "release".
        backend: as for `Model`.
        mesh: as for `Model`. Each process reads only what its devices hold.
        layers: reads, and downloads, only the first so many layers, and no MTP layer.
        frozen_experts: as for `Model`.
        index_format: as for `Model`.
        index_topk_freq: overrides the config's index reuse: one in so many indexers runs, so 1 turns it off.
            `save` still writes the checkpoint's own setting.
        offload: as for `Model`.
        revision: a branch, tag or commit of a hub id. All files come from one commit.

    Returns:
        The model, with the checkpoint's tokenizer.

    Example:
        >>> model = dsv4.load("demo", numerics="exact", layers=2)
    """
    source = Source(folder_or_hub_id, revision)
    stored_config = source.config()
    config = stored_config._with_index_topk_freq(index_topk_freq)
    if layers is not None:
        config = config.first_layers(layers)
    if numerics is None:
        numerics = saved_numerics(source)
        frozen_experts = frozen_experts or was_saved_with_frozen_experts(source)
    spec = make_spec(config, numerics, backend, mesh, frozen_experts, index_format)

    survey = Survey(source, spec)
    model = survey.model
    offloaded_layers = _offloaded_layers(model, offload)
    entries = survey.fetch()

    is_whole = config.num_hidden_layers == stored_config.num_hidden_layers
    model._files = LoadedFiles(
        tuple((name, file.read_bytes()) for name in files.COMPANIONS if (file := source.find(name))),
        stored_config=None if index_topk_freq is None else stored_config,
        drafter=DrafterOrigin.of(source) if config.dspark and is_whole else None,
    )
    log_approximations(model.config)
    blocks = [*model.layers, *model.mtp]
    transfer.fill(model, entries, [codes for i in offloaded_layers for codes in placement.expert_codes(blocks[i])])
    return model


def saved_numerics(source: Source) -> str:
    """The numerics that `save` recorded in a checkpoint, or "release" for any other."""
    numerics = (source.config_keys().get(spellings.ADDITIONS) or {}).get("numerics", "release")
    _checks.one_of(f"{spellings.ADDITIONS}.numerics in the config of {source.name}", numerics, MODES)
    return numerics


def was_saved_with_frozen_experts(source: Source) -> bool:
    """Whether the experts are packed although the recorded numerics would not have them so."""
    return not MODES[saved_numerics(source)].packed and has_packed_experts(source)


def _offloaded_layers(model: Model, offload: int | None) -> list[int]:
    """The layers whose experts stay in host memory. Raises unless the abstract `model` then fits."""
    if not all(linear.is_packed for path, linear in names.linears(model) if names.is_stack(path)):
        if offload and placement.can_offload(model.spec):
            raise ValueError("offload needs packed experts, and this checkpoint's are not: save its `pack` first")
        offload = offload or 0
    return layers_to_offload(model, offload)
