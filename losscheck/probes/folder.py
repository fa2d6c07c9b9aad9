"""A probe on disk: writing it without harm to other files, and knowing it again."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from safetensors.numpy import save

from losscheck.errors import UsageError
from losscheck.probes import tokens
from losscheck.probes.circuits import CONTEXT_LENGTH
from losscheck.probes.families import FAMILIES, checkpoint
from losscheck.probes.heads import eagle3_head, without_mtp
from losscheck.probes.layout import Checkpoint

if TYPE_CHECKING:
    from losscheck.probes.model import ProbeCopies

MANIFEST = "probe.json"
_ENTRIES = ("target", "draft", "eagle3", "target.gguf", "draft.gguf", "mtp.gguf", "Modelfile")
_MODELFILE = f"""FROM ./target.gguf
TEMPLATE "{{{{ .Prompt }}}}"
PARAMETER num_ctx {CONTEXT_LENGTH}
"""


@dataclass(frozen=True)
class Probe:
    directory: Path
    family: str
    paths: Mapping[str, Path]  # what {target}, {draft_gguf} and the like stand for in a command
    context_length: int = CONTEXT_LENGTH

    def copies(self, dtype: Any = None) -> "ProbeCopies":
        """The target for the judges, with its `draft`. `dtype` is what the server runs it in."""
        from losscheck.probes.model import ProbeCopies

        return ProbeCopies.of_probe(self, dtype)


class _Manifest(BaseModel):
    family: str
    design: str  # a digest of the configs and weights, which changes when a release changes them
    files: dict[str, str]  # each file's SHA-256


def write_probe(directory: str | Path, family: str = "attention") -> Probe:
    """Write a probe's target and draft. Only the unchanged files of a probe are ever replaced."""
    folder, checkpoints = _folder(directory), _checkpoints(family)
    try:
        files = _contents(checkpoints)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        manifest = _Manifest(family=family, design=_design(checkpoints), files=digests)
        for path in _replaceable(folder, digests):
            path.unlink()
        for name, data in (files | {MANIFEST: manifest.model_dump_json(indent=2).encode()}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        raise UsageError(f"cannot write a probe in {directory}: {error.strerror}") from error
    return _probe(folder, manifest)


def open_probe(directory: str | Path) -> Probe:
    """The probe that `write_probe` left in this folder, once its files are seen to be unchanged."""
    folder, again = _folder(directory), "write it again in a new folder with `losscheck probe`"
    try:
        if (manifest := _manifest(folder)) is None:
            inside = (folder.parent / MANIFEST).is_file()
            hint = f"did you mean {folder.parent}?" if inside else "`losscheck probe` writes one"
            raise UsageError(f"{directory} is not a probe: it has no valid {MANIFEST}; {hint}")
        if manifest.family not in FAMILIES or manifest.design != _design(
            _checkpoints(manifest.family)
        ):
            raise UsageError(f"another version of losscheck wrote the probe {directory}; {again}")
        present = _occupants(folder)
        found = {name: _digest(present[name]) for name in manifest.files if name in present}
    except OSError as error:
        raise UsageError(f"cannot read the probe {directory}: {error.strerror}") from error
    for name, digest in manifest.files.items():
        if found.get(name) != digest:
            what = "was changed" if name in found else "is missing"
            raise UsageError(f"{name} {what} in the probe {directory}; {again}")
    return _probe(folder, manifest)


def _folder(directory: str | Path) -> Path:
    if not str(directory):
        raise UsageError("the name of the probe's folder is empty")
    return Path(directory).expanduser().absolute()


def _probe(folder: Path, manifest: _Manifest) -> Probe:
    written = {name.split("/")[0] for name in manifest.files}
    paths = {name.lower().replace(".", "_"): folder / name for name in _ENTRIES if name in written}
    return Probe(folder, manifest.family, paths)


def _checkpoints(family: str) -> dict[str, Checkpoint]:
    pair = {"target": checkpoint(family), "draft": checkpoint(family, draft=True)}
    return pair | {"eagle3": eagle3_head()} if family == "eagle3" else pair


def _design(checkpoints: Mapping[str, Checkpoint]) -> str:
    digest = hashlib.sha256(_json(tokens.tokenizer_json()))
    for one in checkpoints.values():
        digest.update(_json(one.config))
        for name, weight in one.weights.items():
            digest.update(name.encode() + weight.tobytes())
    return digest.hexdigest()


def _contents(checkpoints: Mapping[str, Checkpoint]) -> dict[str, bytes]:
    from losscheck.probes.gguf_file import write_gguf

    files, tokenizer = {"Modelfile": _MODELFILE.encode()}, tokens.tokenizer_json()
    for role, one in checkpoints.items():
        files |= {
            f"{role}/config.json": _json(one.config),
            f"{role}/generation_config.json": _json({"eos_token_id": tokens.EOS_ID}),
            f"{role}/model.safetensors": save(one.weights, {"format": "pt"}),
            f"{role}/tokenizer.json": _json(tokenizer),
            f"{role}/tokenizer_config.json": _json(tokens.tokenizer_config(CONTEXT_LENGTH)),
        }
    # Ollama refuses a file with an MTP head, so the target with its head has a file of its own.
    converted = {role: without_mtp(checkpoints[role]) for role in ("target", "draft")}
    if converted["target"].config != checkpoints["target"].config:
        converted["mtp"] = checkpoints["target"]
    with tempfile.TemporaryDirectory() as scratch:
        for role, one in converted.items():
            write_gguf(Path(scratch, role), one, tokenizer, tokens.CHAT_TEMPLATE)
            files[f"{role}.gguf"] = Path(scratch, role).read_bytes()
    return files


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()


def _manifest(folder: Path) -> _Manifest | None:
    if not (folder / MANIFEST).is_file():
        return None
    try:
        return _Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError:
        return None


def _occupants(folder: Path) -> dict[str, Path]:
    """Whatever is not a folder, at or under the names that a probe uses."""
    tops = [folder / entry for entry in _ENTRIES]
    return {
        path.relative_to(folder).as_posix(): path
        for top in tops
        for path in (top, *top.rglob("*"))
        if path.is_symlink() or (path.exists() and not path.is_dir())
    }


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _replaceable(folder: Path, new: Mapping[str, str]) -> list[Path]:
    """The files of an earlier probe, even a half-written one. Any other in the way is refused."""
    earlier, found = _manifest(folder), _occupants(folder)
    old = earlier.files if earlier else {}
    foreign = (
        path
        for name, path in found.items()
        if not (name in old or name in new) or _digest(path) not in (old.get(name), new.get(name))
    )
    manifest = folder / MANIFEST
    unknown = earlier is None and (manifest.exists() or manifest.is_symlink())
    if path := manifest if unknown else next(foreign, None):
        raise UsageError(
            f"{path} is in the way, and is not as `losscheck probe` wrote it; "
            "nothing was written: choose another folder"
        )
    return list(found.values())
