"""One rollout as verl, TRL, slime or prime-rl saves it, under a transcript's names."""

from collections.abc import Mapping
from typing import Any

from losscheck.transcript.generation import PER_TOKEN, describe_unequal

Fields = dict[str, Any]

NAMES = {
    "prompt_token_ids": ("prompt_ids", "prompts"),
    "token_ids": ("completion_ids", "response_ids", "responses"),
    "logprobs": (
        *("rollout_log_probs", "rollout_logprobs", "response_logprobs"),
        *("sampling_per_token_logps", "completion_logprobs", "inference_logprobs"),
    ),
    "trainer_logprobs": ("old_log_probs", "old_per_token_logps"),
    "mask": (),
    "temperatures": ("completion_temperatures",),
    "response_length": ("response_lengths",),
    "prompt": ("input",),
    "text": ("output", "completion", "response"),
}
"""Other names for each field. The first that a rollout has is taken."""

MASKS = (
    *("mask", "response_mask", "loss_mask", "loss_masks"),
    *("completion_mask", "tool_mask", "env_mask"),
)
"""A token is sampled only if all of these say so: TRL has one for padding and one for tools."""

_WITH_PROMPT = ("tokens", "input_ids")  # they hold the prompt and the output
IDS = ("token_ids", *NAMES["token_ids"], *_WITH_PROMPT)
_VALUES = ("logprobs", "trainer_logprobs", "temperatures")
COLUMNS = frozenset(
    {*IDS, *MASKS, "attention_mask", "prompt_mask"}
    | {name for own in ("prompt_token_ids", *_VALUES) for name in (own, *NAMES[own])}
)
"""The lists that have an entry for each token."""

# Each temperature in a rollout costs one more pass of the model over it.
_MOST_TEMPERATURES = 16


def under_own_columns(given: Mapping[str, Any]) -> Fields:
    """The rollout with its lists under our names, each as long as the tokens that it describes."""
    fields = {name: value for name, value in given.items() if value is not None}
    if "rollout_log_probs" in fields and "log_probs" in fields:  # slime's name for the trainer's
        fields.setdefault("old_log_probs", fields["log_probs"])
    spelled = {}
    for own in ("prompt_token_ids", "token_ids", *_VALUES, "response_length"):
        kind = int if own == "response_length" else list
        other = next((name for name in NAMES[own] if isinstance(fields.get(name), kind)), None)
        if own not in fields and other and (own in _VALUES or not _holds_text(fields[other])):
            fields[own], spelled[own] = fields.pop(other), other
    masks = {name: fields.pop(name) for name in MASKS if name in fields}
    masks = {name: _flags(name, mask) for name, mask in masks.items() if isinstance(mask, list)}
    if "token_ids" not in fields and (masks or "response_length" in fields):
        if whole := next((n for n in _WITH_PROMPT if isinstance(fields.get(n), list)), None):
            fields["token_ids"], spelled["token_ids"] = fields.pop(whole), whole
            _split_off_the_prompt(fields)
    elif "response_length" in fields and fields.keys().isdisjoint(("prompt_token_ids", "text")):
        _split_off_the_prompt(fields)
    if fields.get("temperatures") == []:  # prime-rl fills them in later
        del fields["temperatures"]
    if masks or "trainer_logprobs" in fields or "temperatures" in fields or spelled:
        _pair_off(fields, masks, spelled)
    _read_prompt_mask(fields)
    _read_texts(fields, bool(spelled))
    return fields


def _holds_text(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | dict)


def _flags(name: str, mask: list[Any]) -> list[int]:
    for at, flag in enumerate(mask):
        if flag != 0 and flag != 1:
            raise ValueError(f"field {name}[{at}]: a mask holds 0 or 1, not {repr(flag)[:60]}")
    return list(map(int, mask))


def _split_off_the_prompt(fields: Fields) -> None:
    """The output is the last `response_length` of `token_ids`, or what follows the prompt."""
    ids = fields.get("token_ids")
    if not isinstance(ids, list):
        return
    prompt = fields.get("prompt_token_ids")
    echoed = len(prompt) if isinstance(prompt, list) and ids[: len(prompt)] == prompt else 0
    length = fields.get("response_length", len(ids) - echoed)
    if not isinstance(length, int) or not 0 <= length <= len(ids):
        raise ValueError(f"field response_length: {length!r} does not fit {len(ids):,} tokens")
    if start := len(ids) - length:
        fields["prompt_token_ids"], fields["token_ids"] = ids[:start], ids[start:]


def _pair_off(fields: Fields, masks: dict[str, list[int]], spelled: Mapping[str, str]) -> None:
    """Cut each column that also covers the prompt, and refuse any other of the wrong length."""
    prompt, ids = fields.get("prompt_token_ids"), fields.get("token_ids")
    lists = {name: fields[name] for name in ("token_ids", *_VALUES) if name in fields} | masks
    lists = {name: value for name, value in lists.items() if isinstance(value, list)}
    if isinstance(prompt, list) and isinstance(ids, list):
        whole = len(prompt) + len(ids)
        lists = {n: v[len(prompt) :] if len(v) == whole else v for n, v in lists.items()}
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(describe_unequal({spelled.get(n, n): len(v) for n, v in lists.items()}))
    fields |= {name: value for name, value in lists.items() if name not in masks}
    if masks:
        first, *others = (lists[name] for name in masks)
        fields["mask"] = list(map(min, first, *others)) if others else first


def _read_prompt_mask(fields: Fields) -> None:
    """TRL's marks the left padding. prime-rl's says what is trained on, and is all 0."""
    prompt, mask = fields.get("prompt_token_ids"), fields.get("prompt_mask")
    if isinstance(prompt, list) and isinstance(mask, list) and len(mask) == len(prompt):
        padded = mask and mask[-1] and "temperatures" not in fields
        fields |= {"attention_mask": mask} if padded and "attention_mask" not in fields else {}


def _read_texts(fields: Fields, foreign: bool) -> None:
    if "token_ids" not in fields and "text" not in fields and "trainer_logprobs" not in fields:
        text = next((fields[name] for name in NAMES["text"] if name in fields), None)
        if _holds_text(text) and isinstance(text[0], dict):  # type: ignore[index]
            text = text[0].get("content")  # type: ignore[index]
        if isinstance(text, str):
            fields["text"], foreign = text, True
            if "prompt" not in fields and isinstance(fields.get("input"), str):
                fields["prompt"] = fields["input"]
    if foreign and isinstance(fields.get("prompt"), list):
        fields.setdefault("messages", fields.pop("prompt"))


def without_context(fields: Fields) -> Fields:
    """Where there is no prompt, the masked tokens in front are the prompt."""
    ids, mask = fields.get("token_ids"), fields.get("mask")
    has_prompt = not fields.keys().isdisjoint(("prompt_token_ids", "prompt", "messages"))
    if not (isinstance(ids, list) and mask) or mask[0] or has_prompt:
        return fields
    start = mask.index(1) if 1 in mask else len(mask) - 1
    lists = {name: fields.get(name) for name in (*PER_TOKEN, "temperatures")}
    rest = {name: value[start:] for name, value in lists.items() if isinstance(value, list)}
    return fields | rest | {"prompt_token_ids": ids[:start] or None}


def by_temperature(fields: Fields) -> list[Fields]:
    """The rollout once for each of its temperatures, with the tokens at the others masked."""
    given, settings = fields.get("temperatures"), fields.get("settings", {})
    if not (isinstance(given, list) and isinstance(settings, dict)):
        return [fields]
    mask = fields.get("mask") or [1] * len(given)
    used = [value for value, flag in zip(given, mask, strict=True) if flag]
    for value in used:
        if not isinstance(value, int | float):
            raise ValueError(f"field temperatures holds {repr(value)[:60]}, which is no number")
    distinct = list(dict.fromkeys(used))
    if len(distinct) > _MOST_TEMPERATURES:
        many = {"temperature": min(distinct), f"over {_MOST_TEMPERATURES} temperatures": True}
        return [fields | {"settings": settings | many}]
    parts = [fields | {"settings": settings | {"temperature": value}} for value in distinct]
    for part, own in zip(parts, distinct, strict=True) if len(parts) > 1 else ():
        part["mask"] = [int(flag and value == own) for value, flag in zip(given, mask, strict=True)]
    return parts or [fields]
