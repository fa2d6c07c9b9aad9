"""Toys of the window, hybrid and moe families: a probe's layers, over a toy's vocabulary."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from losscheck.errors import UsageError
from losscheck.models.compat import is_hybrid
from losscheck.models.toy import Array, Toy
from losscheck.probes import circuits, families
from losscheck.probes.forward import Network
from losscheck.probes.layout import Checkpoint, stored
from losscheck.probes.tokens import LETTER_IDS

WINDOW = 16  # it wraps often, and still holds a block of 8 drafts

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SPREAD = 1.7  # the standard deviation of a probe's logits


@dataclass(frozen=True)
class FamilyToy(Toy):
    """Its layers are fixed, so `seed` changes only a draft's noise and the tokens past 16."""

    positions: int = circuits.CONTEXT_LENGTH

    @property
    def head(self) -> Array:
        return _checkpoint(self).weights[_HEAD]

    def final_states(self, ids: Array) -> Array:
        network = _network(type(self)(self.cut_from or self.vocabulary, self.seed))
        return network.states(torch.tensor(ids)).numpy()

    def exact(self, ids: Array) -> Array:
        return self.final_states(ids) @ self.head.T

    def build(
        self,
        dtype: torch.dtype,
        device: torch.device | str,
        on_call: Callable[[int], None] | None = None,
    ) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM  # importing it takes seconds

        from losscheck.models.toy_module import make_ready

        source = _checkpoint(self)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**source.config))
            model.load_state_dict(_as_loaded(source.weights, model.state_dict()))
        # `to` would round the rotary frequencies, which a model that is loaded keeps in float32.
        frequencies = {name: v for name, v in model.named_buffers() if "inv_freq" in name}
        make_ready(model, dtype, device, on_call)
        for name, value in frequencies.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value.to(device))
        return model


class WindowToy(FamilyToy):
    family: ClassVar[str] = "window"


class HybridToy(FamilyToy):
    family: ClassVar[str] = "hybrid"


class MoeToy(FamilyToy):
    family: ClassVar[str] = "moe"


TOYS: Mapping[str, type[Toy]] = {toy.family: toy for toy in (Toy, WindowToy, HybridToy, MoeToy)}


def require_supported(family: str) -> None:
    """The architectures are recent, and so is the cache of a hybrid."""
    if family == "attention":
        return
    from transformers import CONFIG_MAPPING, AutoConfig

    config = _probe(family).config
    if config["model_type"] not in CONFIG_MAPPING or (
        family == "hybrid" and not is_hybrid(AutoConfig.for_model(**config))
    ):
        raise UsageError(f"the {family} family needs a newer transformers")


@functools.lru_cache(maxsize=8)
def _network(toy: FamilyToy) -> Network:
    return Network(_checkpoint(toy))


@functools.lru_cache(maxsize=32)
def _checkpoint(toy: FamilyToy) -> Checkpoint:
    """The first 16 tokens are the probe's letters, and each later one a random mix of them."""
    probe, size, letters = _probe(toy.family), toy.cut_from or toy.vocabulary, list(LETTER_IDS)
    rng = np.random.default_rng([toy.seed, size])
    count = len(letters)
    mixes = rng.choice([-1.0, 1.0], (2, max(size, count), count)) / np.sqrt(count)
    mixes[0, :count] = np.eye(count)
    known = probe.weights[_EMBEDDING][letters]
    embedding = known[np.arange(size) % count]
    embedding[:, circuits.TOKEN] = mixes[0, :size] @ known[:, circuits.TOKEN]
    head, other = mixes[:, :size] @ probe.weights[_HEAD][letters] / _SPREAD
    bias = np.eye(circuits.WIDTH)[circuits.CONSTANT] / circuits.LEVEL
    own = {_EMBEDDING: embedding[: toy.vocabulary], _HEAD: toy.output_layer(head, other, bias)}
    config: dict[str, Any] = probe.config | {"vocab_size": toy.vocabulary, "bos_token_id": None}
    return Checkpoint(config | {"eos_token_id": None}, probe.weights | stored(own, config))


@functools.cache
def _probe(family: str) -> Checkpoint:
    """Without the idle layers that engines need, which would only slow each pass."""
    probe = families.checkpoint(family, window=WINDOW)
    working = [name for name, _ in Network(probe).layers]
    weights = {n: w for n, w in probe.weights.items() if not n.startswith(("model.layers", "mtp"))}
    for index, layer in enumerate(working):
        for name, weight in probe.weights.items():
            if name.startswith(f"{layer}."):
                weights[name.replace(layer, f"model.layers.{index}")] = weight
    config = probe.config | {"num_hidden_layers": len(working)}
    if kinds := probe.config.get("layer_types"):
        config["layer_types"] = [kinds[int(name.rpartition(".")[2])] for name in working]
    return Checkpoint(config, weights)


def _as_loaded(weights: Mapping[str, Array], wanted: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Since 5.0, transformers holds the experts of a layer in two stacked tensors."""

    def find(name: str) -> Array:
        if name in weights:
            return weights[name]
        experts, _, matrix = name.rpartition(".")
        parts = matrix.removesuffix("_proj").split("_")
        return np.stack(
            [
                np.concatenate([weights[f"{experts}.{i}.{part}_proj.weight"] for part in parts])
                for i in range(circuits.EXPERTS)
            ]
        )

    return {name: torch.tensor(find(name)) for name in wanted}
