"""Gets a run's model and rows ready: for a new run, for one that resumes, and for one of format 1."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from dsv4_jax.model import Files, Model
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data import corpus, documents
from dsv4_jax.training.data.dataset import Dataset, learn_tokenizer, make_dataset
from dsv4_jax.training.data.files import DataFile, read_files
from dsv4_jax.training.data.report import Report, count, list_names
from dsv4_jax.training.lora import add_lora
from dsv4_jax.training.run import format1, start
from dsv4_jax.training.run.checksum import model_checksum
from dsv4_jax.training.run.folder import FORMAT, RunFolder, RunRecord
from dsv4_jax.training.run.settings import Settings, config_setting


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """Which data a run trains on. The fields are the flags of `dsv4 train`."""

    paths: Sequence[Path]
    include: Sequence[str]
    exclude: Sequence[str]
    field: str | None
    markers: bool
    validation: float
    length: int


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """Which model a run trains."""

    make: Callable[[], Model]
    """Loads the base, or draws the weights. That can take minutes, so all that can be checked without it is."""
    base: str | None
    """The absolute path or the hub id of the base. None is from scratch."""
    lora_rank: int | None
    """None is without adapters."""
    seed: int


class Prepared(NamedTuple):
    """A run's model as it is before the first step, and its rows."""

    model: Model
    dataset: Dataset


def prepare(
    folder: RunFolder, data: DataOptions, model: ModelOptions, settings: Settings, say: Callable[[str], None]
) -> Prepared:
    """Starts a run in `folder`, or checks that the run there is this one.

    Args:
        folder: The run's.
        data: What to train on.
        model: What to train.
        settings: What else a run must keep when it resumes, such as its recipe.
        say: Is told what was read, skipped and held out.

    Returns:
        The model and the rows.
    """
    data_settings = {name: getattr(data, name) for name in ("length", "validation", "markers", "field")}
    settings = settings | data_settings | {"seed": model.seed}
    folder.check_settings(settings)
    if folder.record is None:
        prepared = _start(folder, data, model, settings, say)
    elif folder.record.format == 1:
        prepared = _migrate(folder, folder.record, data, model, settings)
        say(f"Moved {folder.path} to format {FORMAT}. The run keeps the rows that it was started with.")
    else:
        prepared = _reopen(folder, folder.record, data, model)
    say(prepared.dataset.describe())
    return prepared


def _start(
    folder: RunFolder, data: DataOptions, options: ModelOptions, settings: Settings, say: Callable[[str], None]
) -> Prepared:
    report = Report()
    files = read_files(data.paths, report, data.include, data.exclude, folder.path)
    parsed = corpus.parse_files(files, report, data.field)
    split = documents.split(parsed, data.validation)
    file_names = list_names([file.name for file in files])
    say(f"Read {count(len(parsed), 'document')} from {count(len(files), 'file')}: {file_names}")
    for line in report.lines():
        say(line)
    if split.validation:
        held_out_names = list_names([document.name for document in split.validation])
        say(f"Held out {count(len(split.validation), 'document')}: {held_out_names}")

    model, model_settings = _make_model(folder, options)
    if options.base is None:
        model._files = Files(tuple(learn_tokenizer(split, model.config.vocab_size, data.markers).items()))
    report = Report()
    dataset = make_dataset(split, Tokenizer(model), data.length, data.markers, report)
    for line in report.lines():
        say(line)
    folder.store_start(RunRecord(FORMAT, settings | model_settings, options.base), files, dataset, model)
    return Prepared(model, dataset)


def _reopen(folder: RunFolder, record: RunRecord, data: DataOptions, options: ModelOptions) -> Prepared:
    if changed := start.changed_file(folder.start_path, _read_files_again(folder, record, data)):
        folder.refuse(f"other data ({changed})")
    dataset = start.read_dataset(folder.start_path)
    model, _ = _make_model(folder, options)
    if options.base is None:
        model = start.with_untrained(folder.start_path, model)
    return Prepared(model, dataset)


def _migrate(
    folder: RunFolder, record: RunRecord, data: DataOptions, options: ModelOptions, settings: Settings
) -> Prepared:
    """The seed draws the hash tables again, as it did when such a run resumed."""
    folder.check_settings({"model": options.base})
    files = _read_files_again(folder, record, data)
    split = format1.split(files, data.validation)
    model, model_settings = _make_model(folder, options)
    if options.base is None:
        model._files = Files(tuple(format1.learn_tokenizer(split, model.config.vocab_size).items()))
    dataset = format1.make_dataset(split, model, data.length)
    if not split.training or format1.digest(dataset.training) != record.settings.get("data"):
        folder.refuse("other data, or another --validation")
    settings = settings | {"steps": record.settings["steps"]}  # More steps extend the migrated run.
    migrated = RunRecord(FORMAT, settings | model_settings, options.base, started_in_format=1)
    folder.store_start(migrated, files, dataset, model)
    return Prepared(model, dataset)


def _read_files_again(folder: RunFolder, record: RunRecord, data: DataOptions) -> list[DataFile]:
    """The files of a started run, found by the rules that it was started with."""
    if record.started_in_format == 1:
        return format1.read_files(data.paths, data.include, data.exclude, folder.path)
    return read_files(data.paths, Report(), data.include, data.exclude, folder.path)


def _make_model(folder: RunFolder, options: ModelOptions) -> tuple[Model, Settings]:
    """The model with any adapters, and the settings that say which it is. A started run refuses another."""
    model = options.make()
    weights = None if options.base is None else model_checksum(model)
    settings = {"config": config_setting(model.config), "weights": weights}
    folder.check_settings(settings)
    if options.lora_rank is not None:
        model = add_lora(model, options.lora_rank, rngs=nnx.Rngs(options.seed))
    return model, settings
