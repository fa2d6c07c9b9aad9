"""Loading real models and their tokenizers: safetensors only, no remote code, and quietly."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from losscheck.errors import UsageError
from losscheck.models.compat import context_length, dtype_keyword, vocabulary_size
from losscheck.models.devices import resolve_device, resolve_dtype
from losscheck.models.precision import light_copy, rounded_copy, speed_up_half_precision

_FULL_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_HUB_TIMEOUT = 10  # seconds; the hub's own client retries for much longer on a name that is wrong


class ModelCopies:
    """One float32 copy of a model and at most one in half precision, each loaded on first use."""

    def __init__(self, name: str, device: str | torch.device = "auto") -> None:
        self.name = name
        self.device = resolve_device(device)
        self._in_memory = False
        self._half: Any = None

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None, name: str = "the model") -> "ModelCopies":
        """A pair around a model that is already in memory, which is left as it is."""
        pair = cls(name, model.device)
        pair._in_memory = True
        ready = model.dtype == torch.float32 and not model.training
        precise = model if ready else light_copy(model, torch.float32).eval()
        vars(pair).update(precise=precise, config=model.config, tokenizer=tokenizer)
        return pair

    @cached_property
    def precise(self) -> Any:
        return load_model(self.name, torch.float32, self.device)

    def at(self, dtype: str | torch.dtype) -> Any:
        """The model in `dtype`: an honest low-precision copy of a subject that ran in it."""
        dtype = resolve_dtype(dtype)
        if dtype == torch.float32:
            return self.precise
        if self._half is None or self._half.dtype != dtype:
            self._half = None  # freed before the next is made
            if self._in_memory:
                self._half = rounded_copy(self.precise, dtype)
            else:
                self._half = load_model(self.name, dtype, self.device)
        return self._half

    @cached_property
    def config(self) -> Any:
        return load_config(self.name)

    @cached_property
    def tokenizer(self) -> Any:
        """None for a folder that holds no tokenizer."""
        return None if _lacks_tokenizer(self.name) else load_tokenizer(self.name)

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
        config = getattr(self.precise, "generation_config", None) if self._in_memory else None
        if not self._in_memory:
            with suppress(UsageError):  # many models have no generation_config.json
                config = _from_pretrained("GenerationConfig", self.name)
        named = {
            name: getattr(self.config, name, None) for name in ("bos_token_id", "pad_token_id")
        }
        values = named | (config.to_diff_dict() if config else {})
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens at which the model's makers end an output."""
        defaults = self.config
        if not self._in_memory:
            with suppress(UsageError):  # many models have no generation_config.json
                defaults = _from_pretrained("GenerationConfig", self.name)
        eos = getattr(defaults, "eos_token_id", None)
        listed = [eos] if isinstance(eos, int) else eos or ()
        return tuple(token for token in listed if 0 <= token < self.vocabulary)


def copies_of(model: Any, device: str | torch.device, tokenizer: Any = None) -> ModelCopies | None:
    """From a hub name, a folder, or a `transformers` model and perhaps its tokenizer."""
    if model is None or isinstance(model, ModelCopies):
        return model
    if isinstance(model, str | Path):
        return ModelCopies(str(model), device)
    if not is_causal_model(model):
        kind = type(model).__name__
        raise UsageError(f"a model is a hub name, a folder or a transformers model, not {kind}")
    return ModelCopies.of(model, tokenizer, type(model).__name__)


def is_causal_model(value: Any) -> bool:
    """Whether `value` is a `transformers` model. Telling so imports nothing."""
    return isinstance(value, torch.nn.Module) and hasattr(value, "get_output_embeddings")


def load_model(
    name: str, dtype: str | torch.dtype = "float32", device: str | torch.device = "cpu"
) -> Any:
    """The causal language model with this hub name, or in this folder."""
    dtype, device = resolve_dtype(dtype), resolve_device(device)
    config = load_config(name)
    model, loaded = _from_pretrained(
        "AutoModelForCausalLM",
        name,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **dtype_keyword(dtype),
    )
    if missing := sorted(loaded["missing_keys"]):
        raise UsageError(f"model {name!r} lacks {len(missing)} weights, such as {missing[0]}")
    return speed_up_half_precision(model.to(device).eval().requires_grad_(False))


def load_config(name: str) -> Any:
    config = _from_pretrained("AutoConfig", name, trust_remote_code=False)
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if masked or getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"model {name!r} is a {config.model_type}, not a causal language model")
    return config


def load_tokenizer(name: str) -> Any:
    if _lacks_tokenizer(name):  # newer releases would make up an empty one
        raise UsageError(f"model folder {name} has no tokenizer, so it needs token ids, not text")
    tokenizer = _from_pretrained("AutoTokenizer", name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UsageError(f"the tokenizer of model {name!r} has no vocabulary")
    return tokenizer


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


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back the progress bars, advice and warnings of transformers."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def _lacks_tokenizer(name: str) -> bool:
    folder = Path(name).expanduser()
    return folder.is_dir() and not any((folder / file).exists() for file in _TOKENIZER_FILES)


def _from_pretrained(loader: str, name: str, **options: Any) -> Any:
    """Load from a folder or the hub's cache, and go to the hub only for what they lack."""
    place = _locate(name)
    files = _TOKENIZER_FILES if loader == "AutoTokenizer" else ("config.json",)
    at_hand = not Path(place).is_dir() and any(_cached(place, file) for file in files)
    import transformers

    load = getattr(transformers, loader).from_pretrained
    try:
        with quiet_transformers():
            if at_hand:
                with suppress(OSError):  # the cache may hold the config and not the weights
                    return load(place, local_files_only=True, **options)
            return load(place, **options)
    except Exception as error:  # transformers, safetensors and the hub share no base class
        raise UsageError(f"cannot load model {name!r}: {_reason(error)}") from error


def _locate(name: str) -> str:
    """The folder or hub name that `name` stands for, once it is known to exist."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file():
            raise UsageError(f"model folder {name} has no config.json")
        return str(folder)
    if not name or folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"unknown model {name!r}: not a folder, and not a name on the hub")
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    full_name = _FULL_NAMES.get(name, name)
    try:
        for candidate in (full_name, name):
            if _cached(candidate, "config.json"):
                return candidate
        get_hf_file_metadata(hf_hub_url(full_name, "config.json"), timeout=_HUB_TIMEOUT)
    except Exception as error:
        raise UsageError(
            f"unknown model {name!r}: not a folder, and not found on the hub ({_reason(error)})"
        ) from error
    return full_name


def _cached(name: str, file: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, file), str)


def _reason(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which losscheck never runs"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered with status {status}"
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:240]


ModelPair = ModelCopies  # its released name
