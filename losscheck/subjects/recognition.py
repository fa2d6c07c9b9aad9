"""What a server says of itself: its engine, its model and its limits."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from losscheck.engines import LLAMA_CPP, MLX_LM, OLLAMA, SGLANG, TRANSFORMERS, VLLM
from losscheck.errors import UsageError
from losscheck.subjects.http import Client, Failed, Refused
from losscheck.subjects.reply_shapes import MLX_FINGERPRINT

GENERIC = "generic"  # OpenAI's wording, from no known engine

_OWNERS = {
    "vllm": VLLM.name,
    "sglang": SGLANG.name,
    "llamacpp": LLAMA_CPP.name,
    "llama.cpp": LLAMA_CPP.name,
}
_MLX_OWN_MODEL = "default_model"  # any other name loads that model, without the server's adapter
_MOST_NAMED = 8

Card = dict[str, Any]  # an entry of /v1/models


@dataclass(frozen=True)
class Identity:
    dialect: str
    model: str | None = None
    version: str | None = None
    context_length: int | None = None  # of one request
    slots: int | None = None


def identify(client: Client, model: str | None, local_name: str | None) -> Identity:
    """`model` is the user's choice. Failing that, `local_name` picks among several."""
    listing = dig(client.look_up("/v1/models"), "data", kind=list)
    cards = [card for card in listing or () if isinstance(card, dict) and "id" in card]
    owner = str(dig(cards, 0, "owned_by")).lower()
    found = Identity(_OWNERS[owner]) if owner in _OWNERS else _by_own_pages(client)
    if found.dialect == GENERIC and listing is not None and not dig(cards, 0, "owned_by"):
        found = _by_fingerprint(client) or found
    model = model or found.model or _chosen(client, cards, local_name)
    card = next((card for card in cards if card["id"] == model), None)
    context = dig(card, "max_model_len", kind=int) or None
    return with_details(client, replace(found, model=model, context_length=context))


def with_details(client: Client, found: Identity) -> Identity:
    read = _DETAILS.get(found.dialect)
    stated = read(client, found.model) if read else {}
    return replace(found, **{name: value for name, value in stated.items() if value})


def dig(value: Any, *path: str | int, kind: type = object) -> Any:
    """What lies at `path` in a server's JSON, or None if that is missing or of another kind."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value if isinstance(value, kind) else None


def _by_own_pages(client: Client) -> Identity:
    if dig(client.look_up("/props"), "default_generation_settings") is not None:
        return Identity(LLAMA_CPP.name)
    metrics = dig(client.look_up("/metrics"), kind=str) or ""
    if match := re.search(r"^(vllm|sglang|llamacpp):", metrics, re.M):
        return Identity(_OWNERS[match[1]])
    if dig(client.look_up("/api/ps"), "models") is not None:
        return Identity(OLLAMA.name)
    if dig(client.look_up("/info"), "router") == "text-generation-router":
        raise UsageError(
            f"{client.name} is Text Generation Inference (TGI), which losscheck does not support: "
            "it refuses top_p=1, and reads a presence penalty of 0 as a repetition penalty of 2, "
            "so a request cannot ask for the model as it is. Audit its saved output instead"
        )
    if dig(client.look_up("/openapi.json"), "paths", "/load_model") is not None:
        return Identity(TRANSFORMERS.name)
    return Identity(GENERIC)


def _by_fingerprint(client: Client) -> Identity | None:
    """mlx-lm has no page of its own, and shows itself only in a reply."""
    if dig(client.look_up("/health"), "status") != "ok":
        return None
    with suppress(Refused, Failed):
        body = {"model": _MLX_OWN_MODEL, "prompt": "a", "max_tokens": 1}
        reply = client.post("/v1/completions", body)
        if match := MLX_FINGERPRINT.match(str(dig(reply.body, "system_fingerprint"))):
            return Identity(MLX_LM.name, _MLX_OWN_MODEL, match[1])
    return None


def _chosen(client: Client, cards: list[Card], local_name: str | None) -> str | None:
    """Never a guess: some servers unload their model to serve the one that a request names."""
    if not cards:
        return local_name
    local = str(local_name)
    spellings = {local, f"{local}:latest", str(Path(local).resolve())} if local_name else set()
    for fitting in (
        [card for card in cards if str(card["id"]) in spellings],
        [card for card in cards if str(card.get("root")) in spellings],
        [card for card in cards if dig(card, "status", "value") == "loaded"],
        cards,
    ):
        # vLLM lists each alias of a model, with one root.
        if len({str(card.get("root") or card["id"]) for card in fitting}) == 1:
            return str(fitting[0]["id"])
    names = [client.redact(str(card["id"]))[:100] for card in cards[:_MOST_NAMED]]
    listed = ", ".join(names + ["..."] * (len(cards) > _MOST_NAMED))
    raise UsageError(
        f"{client.name} lists {len(cards)} models ({listed}); name one with --served-model"
    )


def _vllm(client: Client, model: str | None) -> dict[str, Any]:
    return {"version": dig(client.look_up("/version"), "version", kind=str)}


def sglang_info(client: Client) -> Any:
    return client.look_up("/server_info") or client.look_up("/get_server_info")


def _sglang(client: Client, model: str | None) -> dict[str, Any]:
    info = sglang_info(client)
    return {
        "version": dig(info, "version", kind=str),
        # Below the model's own limit, and far below it where the cache is small.
        "context_length": dig(info, "max_req_input_len", kind=int),
        "slots": dig(info, "max_running_requests", kind=int),
    }


def _llama_cpp(client: Client, model: str | None) -> dict[str, Any]:
    properties = client.look_up("/props")
    return {
        "version": dig(properties, "build_info", kind=str),
        "context_length": dig(properties, "default_generation_settings", "n_ctx", kind=int),
        "slots": dig(properties, "total_slots", kind=int),
    }


def _ollama(client: Client, model: str | None) -> dict[str, Any]:
    with suppress(Refused, Failed):  # with no prompt, this loads the model, which sets its context
        client.post("/api/generate", {"model": model, "stream": False})
    loaded = dig(client.look_up("/api/ps"), "models", kind=list) or ()
    ours = [each for each in loaded if dig(each, "name") in (model, f"{model}:latest")]
    return {
        "version": dig(client.look_up("/api/version"), "version", kind=str),
        "context_length": dig(ours, 0, "context_length", kind=int),
    }


_DETAILS: Mapping[str, Callable[[Client, str | None], dict[str, Any]]] = {
    VLLM.name: _vllm,
    SGLANG.name: _sglang,
    LLAMA_CPP.name: _llama_cpp,
    OLLAMA.name: _ollama,
}
