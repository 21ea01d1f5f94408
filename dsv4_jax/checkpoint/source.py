"""Where a checkpoint's files come from: a folder, the Hugging Face hub, or for "demo" this package."""

import os
import re
from pathlib import Path

from dsv4_jax.checkpoint.shards import Entry, read_header
from dsv4_jax.config.config import Config, bundled


class Source:
    def __init__(self, location: str | os.PathLike[str], headers_only: bool = False) -> None:
        self.name, self._headers_only = os.fspath(location), headers_only
        self.folder: Path | None = Path(location).expanduser()
        if location == "demo" and not (self.folder / "config.json").is_file():
            self.folder = bundled("demo")
        if self.folder.is_dir():
            return
        if self.folder.exists():
            raise ValueError(f"{self.name} is a file: give the folder that holds config.json and the shards")
        # "runs/latest" is a mistyped path, not a hub id, if there is a folder "runs".
        like_id = isinstance(location, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location)
        if not like_id or self.folder.parent.exists():
            raise FileNotFoundError(f"there is no folder {self.name}")
        self.folder = None

    def config(self) -> Config:
        if (file := self.find("config.json")) is None:
            raise FileNotFoundError(f"{self.name} has no config.json")
        return Config.read(file)

    def header(self, shard: str) -> dict[str, Entry] | None:
        """Downloads the whole shard, unless only headers were asked for."""
        if self.folder is not None or not self._headers_only:
            return read_header(file) if (file := self.find(shard)) else None
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            tensors = parse_safetensors_file_metadata(self.name, shard).tensors
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise self._refusal(shard, error) from None
        except errors.SafetensorsParsingError as error:
            raise ValueError(f"{shard} of {self.name} has a damaged header: {error}") from None
        sizes = {name: x.data_offsets[1] - x.data_offsets[0] for name, x in tensors.items()}
        return {name: Entry(Path(shard), x.dtype, tuple(x.shape), -1, sizes[name]) for name, x in tensors.items()}

    def find(self, file: str) -> Path | None:
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and self._known_absent(file):
                return None
            raise self._refusal(file, error) from None

    def _refusal(self, file: str, error: Exception) -> FileNotFoundError:
        cause = str(error).strip().splitlines()[0]
        return FileNotFoundError(f"{self.name} is no folder, and the hub gave no {file}: {cause}")

    def _known_absent(self, file: str) -> bool:
        """Offline, the hub's cache remembers which files a repository does not have."""
        from huggingface_hub import try_to_load_from_cache

        return not isinstance(try_to_load_from_cache(self.name, file), str | None)
