"""A toy as a real `transformers` model.

A check makes some 100,000 forward passes, and nearly all of a tiny model's time goes on Python
overhead. So ordinary calls take a shortcut, with the caller's real cache: through `toy.forward` in
float32 on the CPU, and otherwise through `toy_torch.forward`. Any other call, and any model that
was copied or altered, runs the code of transformers itself. tests/models/test_toy.py holds the
three equal.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

from losscheck.models import toy, toy_torch
from losscheck.models.compat import GPT2_TAKES_CACHE_OBJECTS, cache_keyword
from losscheck.models.prefixes import LastSequence

_CACHE_NAMES = ("cache", "past_key_values")
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class ToyLM(GPT2LMHeadModel):
    @functools.wraps(GPT2LMHeadModel.forward)  # `generate` reads the signature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        shortcut = _SHORTCUTS.get(self)
        if shortcut and len(args) <= 1 and shortcut.holds():
            named = {name: value for name, value in kwargs.items() if value is not None}
            output = shortcut(named | {"input_ids": args[0]} if args else named)
            if output is not None:
                return output
        return super().forward(*args, **kwargs)


def build_module(
    spec: toy.Toy,
    dtype: torch.dtype,
    device: torch.device | str,
    on_call: Callable[[int], None] | None = None,
) -> ToyLM:
    """`on_call` runs at each forward pass, also at those of a copy."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = ToyLM(config_of(spec))
        model.load_state_dict({k: torch.tensor(v) for k, v in toy.weights_of(spec).items()})
    make_ready(model, dtype, device, on_call)
    if GPT2_TAKES_CACHE_OBJECTS:
        in_numpy = dtype == torch.float32 and model.device.type == "cpu"
        _SHORTCUTS[model] = (_InNumpy if in_numpy else _Shortcut)(model, on_call)
    return model


def config_of(spec: toy.Toy) -> GPT2Config:
    return GPT2Config(
        vocab_size=spec.vocabulary,
        n_positions=spec.positions,
        n_embd=toy.WIDTH,
        n_inner=toy.WIDTH,
        n_layer=toy.LAYERS,
        n_head=toy.HEADS,
        activation_function="relu",
        layer_norm_epsilon=toy.NORM_EPSILON,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        tie_word_embeddings=False,
    )


def make_ready(
    model: Any,
    dtype: torch.dtype,
    device: torch.device | str,
    on_call: Callable[[int], None] | None,
) -> None:
    model.eval().requires_grad_(False).to(device=device, dtype=dtype)
    model.generation_config.top_k = 0  # transformers would otherwise fill in 50
    model.generation_config._from_model_config = False
    if on_call:
        model.get_input_embeddings().register_forward_pre_hook(lambda _, x: on_call(x[0].numel()))


class _Shortcut:
    def __init__(self, model: ToyLM, on_call: Callable[[int], None] | None) -> None:
        self.on_call = on_call
        self.parameters = dict(model.named_parameters())
        self.head = model.lm_head.weight
        self.positions = model.config.n_positions
        self.autocasts = "cuda" if self.head.is_cuda else "cpu"
        self.parts: list[Any] = [model._modules]
        for module in list(model.modules())[1:]:
            self.parts += [module._modules or module._parameters]
            self.parts += [module._forward_hooks, module._forward_pre_hooks]
        self.built = self._state()

    def holds(self) -> bool:
        return self._state() == self.built and not torch.is_autocast_enabled(self.autocasts)

    def _state(self) -> tuple[Any, ...]:
        """The modules, parameters and hooks; the dtype and device."""
        held = itertools.chain.from_iterable(map(dict.values, filter(None, self.parts)))
        return list(map(id, held)), self.head.data_ptr()

    def __call__(self, arguments: dict[str, Any]) -> Any:
        """The model's output, or None for a call that is out of the ordinary."""
        caches = [arguments.pop(name) for name in _CACHE_NAMES if name in arguments]
        if (
            arguments.pop("return_dict", True) is not True
            or arguments.pop("output_attentions", False)
            or arguments.pop("output_hidden_states", False)
            or not arguments.keys() <= _UNDERSTOOD
            or len(caches) > 1
            or any(type(cache) is not DynamicCache for cache in caches)
            or not isinstance(keep := arguments.get("logits_to_keep", 0), int)
        ):
            return None
        use_cache = arguments.get("use_cache", True)
        if not use_cache and (caches or "position_ids" in arguments):
            return None
        past = caches[0].get_seq_length() if caches else 0
        if caches and any(caches[0].get_seq_length(i) != past for i in range(1, toy.LAYERS)):
            return None
        ids, positions, mask = map(arguments.get, ("input_ids", "position_ids", "attention_mask"))
        if not self._shaped(ids, positions, mask, past):
            return None
        cache = caches[0] if caches else DynamicCache() if use_cache else None
        logits = self._logits(ids, positions, mask, cache, past, keep)
        return None if logits is None else _output(logits, cache)

    def _shaped(self, ids: Any, positions: Any, mask: Any, past: int) -> bool:
        if not _are_indices(ids):
            return False
        batch, length = ids.shape
        rows = ((1, length), (batch, length))
        return (
            past + length <= self.positions
            and (positions is None or (_are_indices(positions) and positions.shape in rows))
            and (mask is None or (torch.is_tensor(mask) and mask.shape == (batch, past + length)))
        )

    def _logits(
        self, ids: Any, positions: Any, mask: Any, cache: Any, past: int, keep: int
    ) -> torch.Tensor | None:
        """Those of the last `keep` tokens, or of all for 0."""
        if any(each is not None and each.device != self.head.device for each in (positions, mask)):
            return None
        if self.on_call:
            self.on_call(ids.numel())
        logits = toy_torch.forward(self.parameters, ids, positions, mask, cache, past)
        return logits[:, -keep:].contiguous()


class _InNumpy(_Shortcut):
    def __init__(self, model: ToyLM, on_call: Callable[[int], None] | None) -> None:
        self.weights = {name: value.numpy() for name, value in model.state_dict().items()}  # views
        self.assumed = [value for value in self.weights.values() if value.ndim == 1]
        super().__init__(model, on_call)
        self.vocabulary = len(self.head)
        self.last = LastSequence(self.weights) if self.positions > toy.POSITIONS else None

    def _state(self) -> tuple[Any, ...]:
        """With the biases and the gains, which `toy.forward` does not read."""
        return super()._state(), b"".join(self.assumed)

    def _logits(
        self, ids: Any, positions: Any, mask: Any, cache: Any, past: int, keep: int
    ) -> torch.Tensor | None:
        if (ids := _below(ids, self.vocabulary)) is None:
            return None
        if positions is None:
            positions = np.arange(past, past + ids.shape[1])
        elif (positions := _below(positions, self.positions)) is None:
            return None
        rows = () if mask is None else mask.tolist()
        visible = None if all(map(all, rows)) else np.array(rows, dtype=bool)[:, None, None]

        def update(layer: int, key: toy.Array, value: toy.Array) -> tuple[toy.Array, toy.Array]:
            keys, values = cache.update(torch.from_numpy(key), torch.from_numpy(value), layer)
            return keys.numpy(), values.numpy()

        store = None if cache is None else update
        whole = (
            self.last and not past and len(ids) == 1 and visible is None and _in_order(positions)
        )
        if self.on_call:
            self.on_call(0 if whole else ids.size)
        if self.last and whole:
            logits = self.last.logits(ids[0], store)[None]
        else:
            seen = toy.causal(ids.shape[1], past)
            if visible is not None:
                seen = visible if seen is None else visible & seen
            logits = toy.forward(self.weights, ids, positions, seen, store)
        return torch.from_numpy(logits[:, -keep:].copy())


_SHORTCUTS: "weakref.WeakKeyDictionary[ToyLM, _Shortcut]" = weakref.WeakKeyDictionary()


def _output(logits: torch.Tensor, cache: Any) -> CausalLMOutputWithCrossAttentions:
    """What the constructor would give, without its checks, which take a quarter of a call."""
    output = CausalLMOutputWithCrossAttentions.__new__(CausalLMOutputWithCrossAttentions)
    output["logits"] = logits
    if cache is not None:
        output[cache_keyword()] = cache
    return output


def _in_order(positions: toy.Array) -> bool:
    return bool((positions == np.arange(positions.shape[-1])).all())


def _are_indices(tensor: Any) -> bool:
    is_long = torch.is_tensor(tensor) and tensor.dtype == torch.long
    return is_long and tensor.ndim == 2 and 0 not in tensor.shape


def _below(indices: torch.Tensor, limit: int) -> toy.Array | None:
    """As an array, unless one of them is out of range."""
    rows = indices.tolist()
    return np.array(rows) if min(map(min, rows)) >= 0 and max(map(max, rows)) < limit else None
