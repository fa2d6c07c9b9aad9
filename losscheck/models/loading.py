"""Real models and their tokenizers: one copy of the weights, for every precision."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from losscheck.errors import UsageError
from losscheck.models.assembly import add_adapter, assemble, read_weights
from losscheck.models.checkpoints import ADAPTER_CONFIG, Checkpoint
from losscheck.models.compat import context_length, vocabulary_size
from losscheck.models.compat import quiet_transformers as quiet_transformers
from losscheck.models.devices import resolve_device, resolve_dtype
from losscheck.models.dispatched import is_dispatched
from losscheck.models.placement import Memory, place_of
from losscheck.models.precision import (
    converted_size,
    light_copy,
    ordinary_copy,
    rounded_copy,
    speed_up_half_precision,
)
from losscheck.models.weights import is_spread


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is loaded."""

    revision: str | None = None
    adapter: str | Path | None = None
    trust_remote_code: bool = False
    exact: bool = False  # dequantise to float32, for a subject that does not round
    memory: Memory = field(default_factory=Memory)

    @classmethod
    def of(
        cls,
        model: Any,
        device: str | torch.device,
        dtypes: Sequence[str | torch.dtype | None],
        *,
        max_memory: int | str | None,
        **keywords: Any,
    ) -> "Loading":
        """From a command's keywords. `dtypes` are those that its subjects compute in."""
        for name in ("revision", "adapter"):
            if keywords[name] and not isinstance(model, str | Path | ModelCopies):
                raise UsageError(f"--{name} needs --model, as a hub name or a folder")
        memory = Memory(max_memory, every_gpu=str(device) in ("auto", "cuda"))
        exact = torch.float32 in map(resolve_dtype, filter(None, dtypes))
        return cls(memory=memory, exact=exact, **keywords)

    def for_draft(self) -> "Loading":
        return replace(self, revision=None, adapter=None, exact=False)

    def flags(self) -> dict[str, Any]:
        """Those that were given, for a report or for a command that loads the same model."""
        flags = {
            "revision": self.revision,
            "adapter": self.adapter and str(self.adapter),
            "trust_remote_code": self.trust_remote_code,
            "max_memory": self.memory.cap,
        }
        return {name: value for name, value in flags.items() if value}


class ModelCopies:
    """A model in each precision, over one copy of its weights, which is loaded on first use."""

    def __init__(
        self, name: str, device: str | torch.device = "auto", loading: Loading | None = None
    ) -> None:
        self.name, self.loading = name, loading or Loading()
        self.device = resolve_device(device)
        self._in_memory = False
        self._halves: dict[torch.dtype, Any] = {}
        self._runnable: Any = None

    @classmethod
    def of(
        cls,
        model: Any,
        tokenizer: Any = None,
        name: str = "the model",
        loading: Loading | None = None,
    ) -> "ModelCopies":
        """Copies of a model that is already in memory, which is left as it is."""
        ready = model.dtype == torch.float32 and not (model.training or is_dispatched(model))
        precise = model if ready else light_copy(model, torch.float32).eval()
        pair = cls(name, precise.device, loading)
        pair._in_memory = True
        vars(pair).update(precise=precise, config=model.config, tokenizer=tokenizer)
        return pair

    @cached_property
    def precise(self) -> Any:
        """The model, computing in float32."""
        return self._assembled(torch.float32)

    def at(self, dtype: str | torch.dtype) -> Any:
        """The model in `dtype`: an honest low-precision copy of a subject that ran in it."""
        dtype = resolve_dtype(dtype)
        if dtype == torch.float32:
            return self.precise
        if dtype not in self._halves:
            made = rounded_copy(self.precise, dtype) if self._in_memory else self._assembled(dtype)
            self._halves[dtype] = made
        return self._halves[dtype]

    def runnable(self, dtype: str | torch.dtype) -> Any:
        """`at(dtype)` for decoding, with weights of its own if there is room.

        Converting a weight at each use costs little beside a thousand rows, and much beside one.
        """
        model = self.at(dtype)
        if self._runnable is None or self._runnable.dtype != model.dtype:
            self._runnable = None  # freed before the next is made
            room = self.loading.memory.room(place_of(self.device))
            if is_spread(model) or not 0 < converted_size(model) <= room:
                return model
            self._runnable = ordinary_copy(model)
        return self._runnable

    @cached_property
    def config(self) -> Any:
        return _config_of(self._checkpoint)

    @cached_property
    def tokenizer(self) -> Any:
        """None for a folder that holds no tokenizer. An adapter may bring its own."""
        if self._adapter and self._adapter.file("tokenizer_config.json"):
            return _tokenizer_of(self._adapter)
        return None if self._checkpoint.lacks_tokenizer else _tokenizer_of(self._checkpoint)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The precision that the weights were published in, which engines use by default."""
        saved = self.config.to_dict()
        with suppress(UsageError):
            return resolve_dtype(saved.get("dtype") or saved.get("torch_dtype"))
        return torch.float32

    @property
    def vocabulary(self) -> int:
        return vocabulary_size(self.config)

    @cached_property
    def generation_defaults(self) -> dict[str, Any]:
        """The settings that the model's makers give in its generation config."""
        own = getattr(self.precise, "generation_config", None) if self._in_memory else None
        config = own or self._generation_config
        named = {
            name: getattr(self.config, name, None) for name in ("bos_token_id", "pad_token_id")
        }
        values = named | (config.to_diff_dict() if config else {})
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens at which the model's makers end an output."""
        eos = getattr(self._generation_config or self.config, "eos_token_id", None)
        listed = [eos] if isinstance(eos, int) else eos or ()
        return tuple(token for token in listed if 0 <= token < self.vocabulary)

    @cached_property
    def _generation_config(self) -> Any:
        if not self._in_memory:
            with suppress(UsageError):  # many models have no generation_config.json
                return self._checkpoint.load("GenerationConfig")
        return None

    @cached_property
    def _named(self) -> Checkpoint:
        return Checkpoint(self.name, self.loading.revision, self.loading.trust_remote_code)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        """The one that was named or, if that is an adapter, its base."""
        if not self._named.is_adapter:
            return self._named
        adapter = self._named.read_json(ADAPTER_CONFIG)
        if self.loading.adapter or not (base := adapter.get("base_model_name_or_path")):
            raise UsageError(
                f"{self.name} is an adapter; give it as --adapter, and its base as --model"
            )
        return replace(self._named, name=str(base), revision=adapter.get("revision"))

    @cached_property
    def _adapter(self) -> Checkpoint | None:
        if self.loading.adapter:
            return replace(self._named, name=str(self.loading.adapter), revision=None)
        beside = self._named.is_folder and self._named.file(ADAPTER_CONFIG)
        return self._named if beside or self._named.is_adapter else None

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        memory, exact = self.loading.memory, self.loading.exact
        return read_weights(self._checkpoint, self.config, memory, self.device, exact)

    def _assembled(self, dtype: torch.dtype) -> Any:
        model = assemble(self._checkpoint, self.config, self._weights, dtype, self.device)
        model.generation_config = self._generation_config or model.generation_config
        if self._adapter:
            add_adapter(model, self._adapter)
        return speed_up_half_precision(model)


def copies_of(
    model: Any, device: str | torch.device, tokenizer: Any = None, loading: Loading | None = None
) -> ModelCopies | None:
    """From a hub name, a folder, or a `transformers` model and perhaps its tokenizer."""
    if isinstance(model, str | Path):
        return ModelCopies(str(model), device, loading)
    if model is None or isinstance(model, ModelCopies):
        return model
    if not is_causal_model(model):
        kind = type(model).__name__
        raise UsageError(f"a model is a hub name, a folder or a transformers model, not {kind}")
    return ModelCopies.of(model, tokenizer, type(model).__name__, loading)


def is_causal_model(value: Any) -> bool:
    """Whether `value` is a `transformers` model. Telling so imports nothing."""
    return isinstance(value, torch.nn.Module) and hasattr(value, "get_output_embeddings")


def load_model(
    name: str, dtype: str | torch.dtype = "float32", device: str | torch.device = "cpu"
) -> Any:
    """The causal language model with this hub name, or in this folder."""
    loading = Loading(exact=resolve_dtype(dtype) == torch.float32)
    return ModelCopies(name, device, loading).runnable(dtype)


def load_config(name: str) -> Any:
    return _config_of(Checkpoint(name))


def load_tokenizer(name: str) -> Any:
    return _tokenizer_of(Checkpoint(name))


def encode_prompt(tokenizer: Any, text: str, chat: bool = False) -> list[int]:
    """The ids of `text`; with `chat`, as one user message awaiting the assistant's answer."""
    if tokenizer is None:
        raise UsageError("the model has no tokenizer, so it needs token ids, not text")
    if not text:
        raise UsageError("a prompt is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"a prompt is not valid UTF-8, at character {error.start}") from error
    if chat:
        if not getattr(tokenizer, "chat_template", None):
            raise UsageError("--chat needs a chat template, and the model has none")
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
    if not ids:
        raise UsageError(f"the prompt {text[:40]!r} is empty once tokenised")
    return list(ids)


def require_fit(config: Any, prompt: Sequence[int], tokens: Sequence[int], what: str) -> None:
    """Refuse a prompt and output that the model cannot read. `what` names them in the message."""
    if not prompt:
        raise UsageError(f"{what} has an empty prompt")
    vocabulary, limit = vocabulary_size(config), context_length(config)
    for token in (min(prompt), max(prompt), min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            raise UsageError(
                f"{what} holds token id {token}, outside the model's vocabulary of {vocabulary}"
            )
    if limit and len(prompt) + max(len(tokens) - 1, 0) > limit:  # the last token is never read
        raise UsageError(
            f"{what} is too long: {len(prompt):,} prompt tokens and {len(tokens):,} new ones do "
            f"not fit the model's context length of {limit:,}"
        )


def _config_of(checkpoint: Checkpoint) -> Any:
    config = checkpoint.load("AutoConfig")
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if masked or getattr(config, "is_encoder_decoder", False):
        kind = config.model_type
        raise UsageError(f"model {checkpoint.name!r} is a {kind}, not a causal language model")
    return config


def _tokenizer_of(checkpoint: Checkpoint) -> Any:
    name = checkpoint.name
    if checkpoint.lacks_tokenizer:  # newer releases would make up an empty one
        raise UsageError(f"model folder {name} has no tokenizer, so it needs token ids, not text")
    tokenizer = checkpoint.load("AutoTokenizer")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UsageError(f"the tokenizer of model {name!r} has no vocabulary")
    return tokenizer


ModelPair = ModelCopies  # its released name
