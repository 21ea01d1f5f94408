"""The folders that the `datasets` library writes, as by `save_to_disk`.

A Dataset is a folder of Arrow files, which its state.json lists. A DatasetDict is a folder of such splits.
"""

from collections.abc import Sequence
from pathlib import Path

from dsv4_jax import _checks

_STATE = "state.json"
_INFO = "dataset_info.json"
_SPLITS = "dataset_dict.json"


def data_entries(folder: Path) -> list[Path]:
    """The entries of any folder by name, without what the library keeps there besides the data."""
    entries = sorted(folder.iterdir())
    names = {entry.name for entry in entries}
    if {_STATE, _INFO} <= names:
        return _shards(folder)  # Other Arrow files there are the library's cache, and hold the records again.
    if _INFO in names and (tables := [entry for entry in entries if entry.suffix == ".arrow"]):
        return [table for table in tables if not table.name.startswith("cache-")]  # What `load_dataset` has kept.
    if _SPLITS in names:
        return _splits(folder)
    return entries


def check_one_split(folder: Path, chosen_entries: Sequence[Path]) -> None:
    """Refuses to read several splits of a DatasetDict as one, which would train on its test set."""
    if len(chosen_entries) > 1 and (folder / _SPLITS).exists():
        names = [entry.name for entry in chosen_entries]
        example = folder / ("train" if "train" in names else names[0])
        raise ValueError(f"{folder} has the splits {', '.join(names)}: name those to train on, as in {example}")


def _shards(folder: Path) -> list[Path]:
    listed = _checks.json_object(folder / _STATE).get("_data_files")
    if isinstance(listed, list):
        listed = [shard.get("filename") if isinstance(shard, dict) else None for shard in listed]
    return _listed_entries(folder / _STATE, listed, "shards")


def _splits(folder: Path) -> list[Path]:
    return _listed_entries(folder / _SPLITS, _checks.json_object(folder / _SPLITS).get("splits"), "splits")


def _listed_entries(listing: Path, names: object, what: str) -> list[Path]:
    if not isinstance(names, list) or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise ValueError(f"{listing} does not list the {what} in its folder, as save_to_disk does")
    entries = [listing.parent / name for name in names]
    for entry in entries:
        if not entry.exists():
            raise FileNotFoundError(f"{entry} is missing, and {listing} lists it")
    return entries
