"""What a saved request asked for, as the engine that answered it reads it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from losscheck.engines import ENGINES, LLAMA_CPP, MLX_LM, OLLAMA, TRANSFORMERS, Engine
from losscheck.models.loading import ModelCopies
from losscheck.settings import SETTING_NAMES
from losscheck.transcript import Generation
from losscheck.transcript.file import tidy_settings
from losscheck.transcript.stated import (
    APPLIED,
    fields_in,
    is_harmless,
    is_off,
    own_name,
    under_own_names,
)

# All that Ollama's OpenAI routes pass on, and their own defaults.
_OLLAMA_V1_TAKES = ("presence_penalty", "frequency_penalty", "max_new_tokens", "seed", "stop")
_OLLAMA_V1_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}
# What vLLM and SGLang take from a model's generation config.
_FROM_THE_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ORDERED = ("top_k", "top_p", "min_p", "temperature")


def settings_of(request: Mapping[str, Any], name: str | None, *, native: bool) -> dict[str, Any]:
    """The settings of a request to the engine `name`, on a route of its own if `native`."""
    engine = ENGINES.get(name or "")
    if isinstance(config := request.get("generation_config"), str):  # `transformers serve`
        with suppress(ValueError, RecursionError):
            request = {**request, "generation_config": json.loads(config)}
    given = dict(_OLLAMA_V1_DEFAULTS) if engine is OLLAMA and request and not native else {}
    for wrapper, field, value in fields_in(request):
        if engine is MLX_LM and field in ("repetition_penalty", "top_p") and value == 0:
            continue  # its way to say "off"
        if engine is None or _takes(engine, wrapper, field, native):
            given[field] = value
        elif not is_off(own_name(field), value):
            given[f"{field} (which {engine.name} does not read there)"] = value
    values = under_own_names(given)
    if engine:
        values["order"] = engine.name
    if engine is LLAMA_CPP and isinstance(values.get("samplers"), list):
        values = _with_samplers(values, values.pop("samplers"))
    if engine is OLLAMA:
        values.pop("system", None)  # it is among the messages
    if values.get("best_of") == values.get("n", 1):
        del values["best_of"]
    kept = {k: v for k, v in values.items() if k == "do_sample" or _matters(k, v)}
    return tidy_settings(kept)


def with_defaults(line: Generation, model: ModelCopies | None) -> Generation:
    """`line` with what its engine does about the settings that it leaves out."""
    engine, settings = ENGINES.get(line.defaults_of or ""), line.settings
    if engine:
        settings = _defaults(engine, settings, model) | settings
    if settings.get("min_new_tokens") and (engine or "eos_token_ids" not in settings):
        settings = settings | _masked_eos(settings, model)
    return line if settings is line.settings else line.model_copy(update={"settings": settings})


def unknown_defaults(line: Generation, model: ModelCopies | None) -> list[str]:
    """The settings that `line` leaves to a generation config, where no model is there to tell."""
    engine = ENGINES.get(line.defaults_of or "")
    if model or not (engine and engine.reads_generation_config):
        return []
    sampled = line.settings.get("temperature") != 0
    return [name for name in _FROM_THE_MODEL if sampled and name not in line.settings]


def _matters(name: str, value: Any) -> bool:
    return value not in ([], {}) if name in APPLIED else not is_harmless(name, value)


def _takes(engine: Engine, wrapper: str, field: str, native: bool) -> bool:
    name = own_name(field)
    if engine is OLLAMA and name in APPLIED:
        if (wrapper == "options") != native:
            return False
        if not native:
            return name in (*_OLLAMA_V1_TAKES, *_OLLAMA_V1_DEFAULTS)
    if engine is TRANSFORMERS and wrapper == "generation_config":
        return True
    return name not in SETTING_NAMES or engine.fields.get(name) == field


def _with_samplers(values: dict[str, Any], samplers: list[Any]) -> dict[str, Any]:
    """llama.cpp runs only the steps that `samplers` lists, and in that order."""
    off = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
    values = values | {name: value for name, value in off.items() if name not in samplers}
    penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    if "penalties" not in samplers:
        values |= penalties
    stated = {**LLAMA_CPP.defaults, **values}
    active = [name for name in _ORDERED if stated[name] != off[name]]
    penalised = any(stated.get(name, value) != value for name, value in penalties.items())
    steps = [step for step in samplers if step in active or (penalised and step == "penalties")]
    for engine in (LLAMA_CPP,) if penalised else (LLAMA_CPP, *ENGINES.values()):
        if steps == [step for step in engine.steps if step in steps]:
            return values | {"order": engine.name}
    return values if stated["temperature"] == 0 and not penalised else values | {"samplers": steps}


def _defaults(
    engine: Engine, stated: Mapping[str, Any], model: ModelCopies | None
) -> dict[str, Any]:
    config = model.generation_defaults if model and engine.reads_generation_config else {}
    defaults: dict[str, Any] = {"temperature": 1.0, **engine.defaults}
    if engine is not TRANSFORMERS:
        return defaults | {name: config[name] for name in _FROM_THE_MODEL if name in config}
    if stated.get("do_sample") or config.get("do_sample"):
        defaults["temperature"] = config.get("temperature", 1.0)
    unused = ("do_sample", "temperature", "max_new_tokens", "eos_token_id")
    return defaults | under_own_names({k: v for k, v in config.items() if k not in unused})


def _masked_eos(settings: Mapping[str, Any], model: ModelCopies | None) -> dict[str, Any]:
    """`min_new_tokens` masks the model's own EOS, which a request does not name."""
    least, stops = settings["min_new_tokens"], settings.get("eos_token_ids", [])
    if settings.get("ignore_eos") and least != settings.get("max_new_tokens"):
        return {"min_new_tokens (with ignore_eos)": least}
    if model is None:
        return {} if stops else {"min_new_tokens (with no model to name the EOS)": least}
    return {"eos_token_ids": list(dict.fromkeys([*stops, *model.eos_token_ids]))}
