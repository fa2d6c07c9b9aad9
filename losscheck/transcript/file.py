"""The transcript format: JSON Lines, one generation a line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from losscheck.errors import UsageError
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.transcript.batches import rows_of
from losscheck.transcript.generation import (
    FORMAT_VERSION,
    PER_PROMPT_TOKEN,
    PER_TOKEN,
    Count,
    Generation,
    TokenId,
)
from losscheck.transcript.records import FileRecord, describe_problem, read_lines, read_records
from losscheck.transcript.request_fields import NEUTRAL, WRAPPERS
from losscheck.transcript.rollouts import by_temperature, under_own_columns, without_context
from losscheck.transcript.stated import APPLIED, fields_in, own_name, under_own_names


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
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, int | float | str) else value)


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
    eos_token_ids: Annotated[list[Annotated[TokenId, _Whole]], _Listed] | None = None
    stop_sequences: list[list[Annotated[TokenId, _Whole]]] | None = None
    order: str | None = None
    penalty_window: Annotated[int, _Whole] | None = None
    max_new_tokens: Annotated[Count, _Whole] | None = None
    seed: Annotated[int, _Whole] | None = None
    stop: Annotated[list[str], _Listed] | None = None


_IGNORED_LABEL = -100  # how transformers marks padding among labels
_COMMON_FIELDS = {
    *("prompt_token_ids", "token_ids", "prompt", "text", "settings", "finish_reason"),
    *("logprobs", "top_logprobs", "ranks", "prompt_logprobs", "mask", "trainer_logprobs"),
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


def generations_from(record: FileRecord) -> Iterator[Generation]:
    """Those in a line of a transcript, or in a training framework's rollout or batch."""
    for row in rows_of(record):
        if not isinstance(row.value, dict):
            yield generation_from(row)
            continue
        try:
            fields = under_own_columns(row.value)
            _drop_marked_padding(fields)
            parts = by_temperature(without_context(fields))
        except ValueError as error:
            raise row.refuse(error) from error
        yield from (generation_from(replace(row, value=part)) for part in parts)


def generation_from(record: FileRecord) -> Generation:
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
        _drop_marked_padding(fields)
        if isinstance(settings := fields.get("settings", {}), dict):
            fields["settings"] = settings = tidy_settings(
                under_own_names(_beside(fields) | settings)
            )
            if "transformers_version" in settings:  # a saved GenerationConfig omits its defaults
                fields["defaults_of"] = "transformers"
                if not settings.get("do_sample"):
                    settings["temperature"] = 0
        generation = _validated(fields)
    except ValueError as error:
        raise record.refuse(error) from error
    outputs = (generation.token_ids, generation.text, generation.trainer_logprobs)
    if all(each is None for each in outputs) and not generation.failure:
        raise record.refuse(
            "field token_ids is missing, and no text stands in for it; if it has another name, "
            "give audit --field token_ids=NAME"
        )
    return generation


def _beside(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a line holds outside its `settings`."""
    shaping = {*SETTING_NAMES, *NEUTRAL}
    found = {
        name: value
        for name, value in fields.items()
        if own_name(name) in shaping and isinstance(value, int | float)
    }
    for name in ("request", *WRAPPERS):
        inner = fields.get(name)
        names = {own_name(n) for _, n, _ in fields_in(inner)} if isinstance(inner, dict) else set()
        if names & {*APPLIED, *NEUTRAL}:  # another program's `options` may be something else
            found |= fields[name]
    return found


def _drop_marked_padding(fields: dict[str, Any]) -> None:
    """Drop the ends of the prompt and the output that -100 or an `attention_mask` marks."""
    prompt, tokens, mask = map(fields.get, ("prompt_token_ids", "token_ids", "attention_mask"))
    if not isinstance(tokens, list):
        return
    prompt = prompt if isinstance(prompt, list) else []
    sizes = (len(prompt), len(prompt) + len(tokens))
    if not (isinstance(mask, list) and len(mask) in sizes):
        if _IGNORED_LABEL not in prompt and _IGNORED_LABEL not in tokens:
            return
        mask = []
    fields.pop("attention_mask", None)
    own, rest = mask[: len(prompt)], mask[len(prompt) :]
    if prompt and tokens[: len(prompt)] == prompt:  # the output repeats the padded prompt
        rest = rest or own
    for names, ids, marks in (
        (PER_PROMPT_TOKEN, prompt, own),
        ((*PER_TOKEN, "temperatures"), tokens, rest),
    ):
        real = [
            at
            for at, token in enumerate(ids)
            if token != _IGNORED_LABEL and (at >= len(marks) or marks[at])
        ]
        span = slice(real[0], real[-1] + 1) if real else slice(0)
        for name in names:
            if isinstance(fields.get(name), list) and len(fields[name]) == len(ids):
                fields[name] = fields[name][span]


def _validated(fields: dict[str, Any]) -> Generation:
    """Another program's line may use the name of a field that we added for something else."""
    if fields.get("token_ids") or fields.get("text"):
        fields.pop("failure", None)
    try:
        return Generation.model_validate(fields, strict=True)
    except ValidationError as error:
        if isinstance(fields.get("format_version"), int):
            raise
        foreign = {each["loc"][0] for each in error.errors() if each["loc"]} - _COMMON_FIELDS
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
    return chain.from_iterable(map(generations_from, read_records(path, read_lines(path))))


def write_transcript(path: str | Path, generations: Iterable[Generation]) -> None:
    """Write each generation as it arrives. An existing file is never overwritten."""
    with _create(path) as file:
        for generation in generations:
            append_line(file, generation)


def _create(path: str | Path) -> IO[str]:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return open(path, "x", encoding="utf-8", newline="\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def append_line(file: IO[str], generation: Generation) -> None:
    fields = {"format_version": FORMAT_VERSION} | generation.model_dump(exclude_defaults=True)
    try:
        file.write(json.dumps(fields) + "\n")
        file.flush()
    except OSError as error:
        raise UsageError(f"cannot write {file.name}: {error.strerror}") from error
