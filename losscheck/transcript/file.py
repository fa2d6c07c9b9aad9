"""The transcript format: JSON Lines, one generation a line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from losscheck.errors import UsageError
from losscheck.settings import Settings
from losscheck.transcript.generation import FORMAT_VERSION, Count, Generation, TokenId
from losscheck.transcript.records import Record, describe_problem, read_lines, read_records


def _whole(value: Any) -> Any:
    """Some writers, such as pandas, save the id 504 as 504.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _keyed_by_id(value: Any) -> Any:
    """JSON has only strings for keys."""
    if not isinstance(value, dict):
        return value
    return {
        int(key) if isinstance(key, str) and key.isdecimal() else key: item
        for key, item in value.items()
    }


_Whole = BeforeValidator(_whole)
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, int | str) else value)


class _SavedSettings(BaseModel):
    """The types of the settings. `Settings` checks their ranges."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    logit_bias: Annotated[dict[TokenId, Any], BeforeValidator(_keyed_by_id)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_new_tokens: Annotated[int, _Whole] | None = None
    temperature: float | None = None
    top_k: Annotated[int, _Whole] | None = None
    top_p: float | None = None
    min_p: float | None = None
    eos_token_ids: Annotated[list[TokenId], _Listed] | None = None
    stop_sequences: list[list[TokenId]] | None = None
    order: str | None = None
    penalty_window: Annotated[int, _Whole] | None = None
    max_new_tokens: Annotated[Count, _Whole] | None = None
    seed: Annotated[int, _Whole] | None = None
    stop: Annotated[list[str], _Listed] | None = None


KNOWN_SETTINGS = tuple(_SavedSettings.model_fields)
_COMMON_FIELDS = {
    *("prompt_token_ids", "token_ids", "prompt", "text", "settings", "finish_reason"),
    *("logprobs", "top_logprobs", "ranks", "prompt_logprobs"),
}


def tidy_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without its nulls, or a UsageError that names the setting at fault."""
    try:
        tidy = _SavedSettings.model_validate(values).model_dump(exclude_none=True)
    except ValidationError as error:
        raise UsageError(describe_problem(error).replace("field ", "field settings.", 1)) from error
    if tidy.get("top_k") == -1:  # how vLLM and SGLang spell "off"
        tidy["top_k"] = 0
    try:
        Settings.from_mapping(tidy)
    except UsageError as error:
        raise UsageError(f"field settings: {error}") from error
    return tidy


def generation_from(record: Record) -> Generation:
    """The generation on one line of a transcript."""
    if not isinstance(record.value, dict):
        raise record.refuse(f"expected a JSON object, not {repr(record.value)[:60]}")
    fields = {name: value for name, value in record.value.items() if value is not None}
    version = fields.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise record.refuse(f"field format_version: {version} needs a later release of losscheck")
    try:
        for name in ("top_logprobs", "prompt_top_logprobs"):
            if isinstance(fields.get(name), list):
                fields[name] = [_alternatives(entry) for entry in fields[name]]
        for name in ("token_ids", "prompt_token_ids", "ranks"):
            if isinstance(fields.get(name), list):
                fields[name] = [_whole(value) for value in fields[name]]
        if isinstance(fields.get("settings"), dict):
            fields["settings"] = tidy_settings(fields["settings"])
        generation = _validated(fields)
    except ValueError as error:
        raise record.refuse(error) from error
    if generation.token_ids is None and generation.text is None and not generation.failure:
        raise record.refuse("field token_ids is missing, and no text stands in for it")
    return generation


def _validated(fields: dict[str, Any]) -> Generation:
    """Another program's line may use the name of a field that we added for something else."""
    if "token_ids" in fields or "text" in fields:
        fields.pop("failure", None)
    try:
        return Generation.model_validate(fields, strict=True)
    except ValidationError as error:
        if isinstance(fields.get("format_version"), int):
            raise
        foreign = {each["loc"][0] for each in error.errors()} - _COMMON_FIELDS
    kept = {name: value for name, value in fields.items() if name not in foreign}
    return Generation.model_validate(kept, strict=True)


def _alternatives(entry: Any) -> Any:
    """{id: logprob}, also from a list of [id, logprob] or of {"id": ..., "logprob": ...}."""
    if not isinstance(entry, list):
        return _keyed_by_id(entry)
    try:
        return dict(
            (item.get("id", item.get("token_id")), item.get("logprob"))
            if isinstance(item, dict)
            else item
            for item in entry
        )
    except (TypeError, ValueError):
        return entry  # validation names its place


def read_transcript(path: str | Path) -> Iterator[Generation]:
    """Stream a transcript. A broken line raises UsageError, with its number and field."""
    return map(generation_from, read_records(path, read_lines(path)))


def write_transcript(path: str | Path, generations: Iterable[Generation]) -> None:
    """Write each generation as it arrives. An existing file is never overwritten."""
    with open_transcript(path) as file:
        for generation in generations:
            append_line(file, generation)


def open_transcript(path: str | Path, *, append: bool = False) -> IO[str]:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return open(path, "a" if append else "x", encoding="utf-8", newline="\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def append_line(file: IO[str], generation: Generation) -> None:
    fields = {"format_version": FORMAT_VERSION} | generation.model_dump(exclude_defaults=True)
    try:
        file.write(json.dumps(fields) + "\n")
        file.flush()
    except OSError as error:
        raise UsageError(f"cannot write {file.name}: {error.strerror}") from error
