"""A model's files, in a folder or on the hub: safetensors only, and no remote code unasked."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from losscheck.errors import UsageError
from losscheck.models.compat import quiet_transformers
from losscheck.models.placement import require_disk

ADAPTER_CONFIG = "adapter_config.json"

_FULL_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
_CONFIGS = ("config.json", ADAPTER_CONFIG)
# A download that is under way, or was cut short, can leave the others without these.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model")
_TOKENIZER_FILES = (*_VOCABULARIES, "vocab.json", "tokenizer_config.json")
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}
_HUB_TIMEOUT = 10  # seconds; the hub's own client retries for much longer on a name that is wrong


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def place(self) -> str:
        """The folder or hub name that the name stands for, once it is known to exist."""
        name, folder = self.name, Path(self.name).expanduser()
        if name and folder.is_dir():
            if not any((folder / file).is_file() for file in _CONFIGS):
                raise UsageError(f"model folder {name} has no config.json")
            if self.revision:
                raise UsageError(f"--revision is for a name on the hub, and {name} is a folder")
            return str(folder)
        if not name or folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UsageError(f"unknown model {name!r}: not a folder, and not a name on the hub")
        return self._on_the_hub()

    @property
    def is_folder(self) -> bool:
        return Path(self.place).is_dir()

    @property
    def lacks_tokenizer(self) -> bool:
        return self.is_folder and not any(map(self.file, _TOKENIZER_FILES))

    def file(self, name: str) -> Path | None:
        """One of its files, fetched if need be. None if it has no such file."""
        if (path := self._at_hand(name)) or self.is_folder:
            return path
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError

        with self.explaining(), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.place, name, revision=self.revision))
        return None

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        with self.explaining():
            return dict(json.loads(path.read_text())) if path else {}

    @cached_property
    def is_adapter(self) -> bool:
        """Whether it holds an adapter, and no model of its own."""
        if self.is_folder:
            whole = self.file(_WEIGHTS) or self.file(_SHARDS)
            return bool(self.file(ADAPTER_CONFIG) and not whole)
        return not self._at_hand("config.json") and bool(self.file(ADAPTER_CONFIG))

    def floats(self) -> dict[str, tuple[torch.dtype, int]]:
        """The dtype and size of each weight that is not quantised, from the files' headers."""
        found = {}
        for name in self._weight_files():
            if not (path := self.file(name)):
                raise UsageError(
                    f"cannot load model {self.name!r}: found no {name}, and only safetensors "
                    "are read"
                )
            with self.explaining(), safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    if dtype := _FLOATS.get(header.get_dtype()):
                        found[key] = dtype, math.prod(header.get_shape())
        return found

    def load(self, loader: str, **options: Any) -> Any:
        """Call a `from_pretrained`. It goes to the hub only for what the hub's cache lacks."""
        import transformers

        files = _VOCABULARIES if loader == "AutoTokenizer" else ("config.json",)
        at_hand = not self.is_folder and any(map(self._at_hand, files))
        load = getattr(transformers, loader).from_pretrained
        options |= {"revision": self.revision} if self.revision else {}
        if loader.startswith("Auto"):
            options["trust_remote_code"] = self.trust_remote_code
        with self.explaining():
            if at_hand:
                with suppress(OSError):  # the cache may hold the config and not the weights
                    return load(self.place, local_files_only=True, **options)
            return load(self.place, **options)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Work quietly, and turn a failure into a message about this model."""
        try:
            with quiet_transformers():
                yield
        except UsageError:
            raise
        except Exception as error:  # transformers, safetensors and the hub share no base class
            raise UsageError(f"cannot load model {self.name!r}: {_reason(error)}") from error

    def _weight_files(self) -> list[str]:
        """Their names, once it is known that the disk has room for those still to be fetched."""
        from huggingface_hub import constants

        if self._at_hand(_WEIGHTS) or not (index := self.read_json(_SHARDS)):
            return [_WEIGHTS]
        with self.explaining():
            names = sorted(set(index["weight_map"].values()))
            if not self.is_folder:
                lacking = sum(not self._at_hand(name) for name in names) / len(names)
                size = index.get("metadata", {}).get("total_size", 0)
                require_disk(lacking * size, constants.HF_HUB_CACHE, "HF_HOME", self.name)
        return names

    def _at_hand(self, name: str) -> Path | None:
        path = Path(self.place, name) if self.is_folder else self._cached(self.place, name)
        return Path(path) if path and Path(path).is_file() else None

    def _on_the_hub(self) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import EntryNotFoundError

        full_name = _FULL_NAMES.get(self.name, self.name)

        def look_for(file: str) -> str:
            url = hf_hub_url(full_name, file, revision=self.revision)
            get_hf_file_metadata(url, timeout=_HUB_TIMEOUT)
            return full_name

        try:
            for candidate in (full_name, self.name):
                if any(self._cached(candidate, file) for file in _CONFIGS):
                    return candidate
            with suppress(EntryNotFoundError):
                return look_for("config.json")
            return look_for(ADAPTER_CONFIG)
        except Exception as error:
            at = f" at revision {self.revision!r}" if self.revision else ""
            raise UsageError(
                f"unknown model {self.name!r}: not a folder, and not found on the hub{at} "
                f"({_reason(error)})"
            ) from error

    def _cached(self, name: str, file: str) -> str | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, file, revision=self.revision)
        return path if isinstance(path, str) else None


def _reason(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which runs only with --trust-remote-code"
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory; give it less with --max-memory"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered with status {status}"
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:240]
