"""The settings that a saved line states: under losscheck's names, and those it cannot apply."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from losscheck.engines import LLAMA_CPP, MLX_LM, OLLAMA
from losscheck.settings import PENALTIES, SETTING_NAMES, Settings, engine_of
from losscheck.transcript import request_fields as known
from losscheck.transcript.generation import Generation

APPLIED = frozenset(
    {*SETTING_NAMES, "order", "penalty_window", "grammar", "max_new_tokens", "seed", "stop"}
)
_NO_SEED = (-1, 2**32 - 1)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=\w)[- ](?=\w)")
_OFF = Settings().to_dict()


def fields_in(values: Mapping[str, Any], wrapper: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each field that is not null, as (wrapper, name, value). Wrapped ones come last, and win."""
    inner = []
    for key, value in values.items():
        name = (
            _WORD_BREAK.sub("_", key.strip()).lower() if key.isascii() and "(" not in key else key
        )
        if name in known.WRAPPERS and isinstance(value, dict):
            inner.append(fields_in(value, name))
        elif value is not None:
            yield wrapper, name, value
    for fields in inner:
        yield from fields


def own_name(name: str) -> str:
    return known.ALIASES.get(name, name)


def is_off(name: str, value: Any) -> bool:
    if name in _OFF:
        return value == _OFF[name] or value in ([], {}) or (name, value) == ("top_k", -1)
    return value in ("", [], {}) or value in known.NEUTRAL.get(name, ())


def is_harmless(name: str, value: Any) -> bool:
    """Whether a field that losscheck does not apply leaves the output as it is."""
    listed = name in known.HARMLESS or name.startswith(known.HARMLESS_PREFIXES)
    return listed or is_off(name, value)


def under_own_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in any library's words. What has no name here keeps the one that it came with."""
    values: dict[str, Any] = {}
    for name, value in {name: value for _, name, value in fields_in(given)}.items():
        own = own_name(name)
        if own == "stop_sequences" and _holds(value, str):
            own = "stop"
        if own == "grammar" and not (isinstance(value, dict) and "eos_token_ids" in value):
            own = "grammar (in an engine's syntax)"
        if own == "eos_token_ids" and own in values:
            value = [*_listed(values[own]), *_listed(value)]
        elif own in _OFF and own in values and values[own] != value:
            own = f"{own} (given twice)"
        values[own] = value
    if values.get("do_sample") is False:
        values["temperature"] = 0
        del values["do_sample"]
    if values.get("seed") in _NO_SEED:
        del values["seed"]
    if values.get("max_new_tokens") in (-1, -2):  # to llama.cpp and Ollama, no limit
        del values["max_new_tokens"]
    if values.get("ignore_eos") is True:
        values.pop("eos_token_ids", None)
    if isinstance(bias := values.get("logit_bias"), list):
        values["logit_bias"] = _from_pairs(bias)
    _settle_window(values, any(name == "repeat_last_n" for _, name, _ in fields_in(given)))
    return values


def unapplied(generation: Generation) -> list[str]:
    """The settings that may have shaped this output, and that losscheck cannot apply."""
    settings = generation.settings
    spared: set[str] = set()
    if settings.get("temperature") == 0:
        spared |= known.SPARE_THE_BEST
    if generation.prompt_token_ids is not None and not generation.prompt_retokenised:
        spared |= known.SHAPE_THE_PROMPT
    if engine_of(settings.get("order", "")) not in (LLAMA_CPP.name, OLLAMA.name):
        spared.add("ignore_eos")  # these two ban the EOS; the others only go on after it
    return [
        name
        for name, value in settings.items()
        if name not in APPLIED and name not in spared and not is_harmless(name, value)
    ]


def describe_unapplied(names: Iterable[str], lines: int, total: int) -> str:
    listed = ", ".join(sorted(name[:60] for name in names))[:400]
    return (
        f"{lines:,} of {total:,} outputs were not judged, since they have settings that losscheck "
        f"cannot apply: {listed}. If one has no effect on the tokens, remove it from the file."
    )


def _holds(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _from_pairs(bias: list[Any]) -> dict[Any, Any]:
    """llama.cpp's form, in which null or false bans a token."""
    try:
        pairs = [(x["token"], x["bias"]) if isinstance(x, dict) else x for x in bias]
        return {t: float("-inf") if size is None or size is False else size for t, size in pairs}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("field logit_bias must hold pairs of an id and a bias") from error


def _settle_window(values: dict[str, Any], as_llama_cpp: bool) -> None:
    """One `penalty_window`, from llama.cpp's `repeat_last_n` or from mlx-lm's three sizes."""
    if as_llama_cpp and values["penalty_window"] == 0:
        values |= {name: _OFF[name] for name in PENALTIES}
    elif as_llama_cpp and values["penalty_window"] == -1:
        values["penalty_window"] = 0
    sizes = [values.pop(field, None) for field in MLX_LM.window_fields]
    usual = MLX_LM.defaults["penalty_window"]
    used = [
        usual if size is None else size
        for name, size in zip(PENALTIES, sizes, strict=True)
        if name in values and not is_off(name, values[name])
    ]
    if used and any(size is not None for size in sizes):
        alike = all(size == used[0] for size in used)
        values |= {"penalty_window": used[0]} if alike else {"unequal penalty windows": used}
