"""Each engine's own rules: how it shapes logits, where it stops, and what it takes and tells."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Penalties:
    """What the three penalties count. The defaults are those of transformers and OpenAI."""

    repetition_counts_prompt: bool = True
    presence_counts_prompt: bool = False  # and so does the frequency penalty
    repetition_first: bool = True  # it scales, so the order matters; the other two subtract


@dataclass(frozen=True)
class Counters:
    """The totals on a server's `/metrics` page, by their names there."""

    drafted: tuple[str, ...] = ()
    accepted: tuple[str, ...] = ()
    cached: tuple[str, ...] = ()
    preempted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Advice:
    """How to start a server so that each thing happens and shows. None: it has no such thing."""

    speculation: str | None = None
    cache: str | None = None
    preemption: str | None = None


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    steps: tuple[str, ...]  # those whose order matters, as the engine runs them
    penalties: Penalties = Penalties()
    # Another engine whose order it follows for some models, with no sign of it in a reply.
    other_order: str | None = None

    # Whether a grammar masks before the other steps. If not, a token is drawn without it, and
    # only an illegal one is drawn again, with the mask first.
    masks_first: bool = True

    # The settings that its server takes, each with the field that carries it.
    fields: Mapping[str, str] = field(default_factory=dict)
    window_fields: tuple[str, ...] = ()  # those that carry `penalty_window`
    top_k_off: int = 0

    # What a setting that is left out comes to, where that is not "off".
    defaults: Mapping[str, float] = field(default_factory=dict)
    reads_generation_config: bool = False  # whether the model's own defaults come before those

    # Tokens that end an output by their spelling alone, beside the model's EOS.
    end_spellings: frozenset[str] = frozenset()
    lists_eos: bool = True  # whether the token that ended an output is among the listed ids

    # Whether its slots may draw on one context, and get an error when that is full.
    shares_context: bool = False

    counters: Counters = Counters()
    # Whether it exports a count of drafts only when it was started with a drafter.
    counter_claims_speculation: bool = False
    advice: Advice = Advice()


def _named_alike(*settings: str) -> dict[str, str]:
    return {name: name for name in ("temperature", "top_k", "top_p", "min_p", *settings)}


_ADDITIVE = ("presence_penalty", "frequency_penalty")
_VLLM_FIELDS = _named_alike("logit_bias", "repetition_penalty", *_ADDITIVE) | {
    "min_new_tokens": "min_tokens",
    "eos_token_ids": "stop_token_ids",
}
_ALL_COUNT_THE_PROMPT = Penalties(presence_counts_prompt=True)

TRANSFORMERS = Engine(
    name="transformers",
    steps=("logit_bias", "penalties", "temperature", "top_k", "top_p", "min_p"),
    # `transformers serve` reads a field named frequency_penalty as a repetition penalty.
    fields=_named_alike("repetition_penalty"),
    defaults={"temperature": 0, "top_k": 50},
    reads_generation_config=True,
    lists_eos=False,
)
VLLM = Engine(
    name="vllm",
    steps=("logit_bias", "penalties", "temperature", "min_p", "top_k", "top_p"),
    fields=_VLLM_FIELDS,
    reads_generation_config=True,
    counters=Counters(
        drafted=("vllm:spec_decode_num_draft_tokens_total",),
        accepted=("vllm:spec_decode_num_accepted_tokens_total",),
        cached=("vllm:prefix_cache_hits_total",),
        preempted=("vllm:num_preemptions_total",),
    ),
    counter_claims_speculation=True,
    advice=Advice(
        speculation="--speculative-config",
        cache="--enable-prefix-caching --enable-prompt-tokens-details",
        preemption="a small --num-gpu-blocks-override",
    ),
)
SGLANG = Engine(
    name="sglang",
    # It measures top_p before top_k renormalises, which comes to running top_p first.
    steps=("penalties", "logit_bias", "temperature", "top_p", "top_k", "min_p"),
    penalties=Penalties(repetition_counts_prompt=False, repetition_first=False),
    fields=_VLLM_FIELDS,
    top_k_off=-1,
    reads_generation_config=True,
    counters=Counters(
        drafted=("sglang:spec_verify_calls_total",),
        cached=("sglang:cached_tokens_total",),
        preempted=("sglang:num_retracted_requests_total",),
    ),
    advice=Advice(
        speculation="--speculative-algorithm",
        cache="--enable-cache-report, without --disable-radix-cache",
        preemption="--enable-metrics, with SGLANG_TEST_RETRACT=1 or a small --max-total-tokens",
    ),
)
LLAMA_CPP = Engine(
    name="llama.cpp",
    steps=("logit_bias", "penalties", "top_k", "top_p", "min_p", "temperature"),
    penalties=_ALL_COUNT_THE_PROMPT,
    masks_first=False,
    fields=_named_alike("logit_bias", *_ADDITIVE) | {"repetition_penalty": "repeat_penalty"},
    window_fields=("repeat_last_n",),
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_window": 64},
    end_spellings=frozenset(
        {
            *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>"),
            *("<|eom_id|>", "<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>"),
            *("<EOT>", "_<EOT>", "[EOT]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
            # The marks between files in code models.
            *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|file_sep|>"),
            *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
        }
    ),
    counters=Counters(
        drafted=("llamacpp:spec_decode_num_draft_tokens_total",),
        cached=("llamacpp:prompt_tokens_cached_total",),
    ),
    shares_context=True,
    advice=Advice(speculation="--spec-type", cache="--cache-prompt"),
)
OLLAMA = replace(
    LLAMA_CPP,  # whose sampler it uses, except for models that it runs with code of its own
    name="ollama",
    other_order="transformers",
    fields=_named_alike(*_ADDITIVE) | {"repetition_penalty": "repeat_penalty"},
    defaults={
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "penalty_window": 64,
    },
    lists_eos=False,
    counters=Counters(),
    shares_context=False,
    advice=Advice(),
)
MLX_LM = Engine(
    name="mlx-lm",
    steps=("logit_bias", "penalties", "top_p", "min_p", "top_k", "temperature"),
    penalties=_ALL_COUNT_THE_PROMPT,
    fields=_named_alike("logit_bias", "repetition_penalty", *_ADDITIVE),
    window_fields=("repetition_context_size", "presence_context_size", "frequency_context_size"),
    defaults={"temperature": 0, "penalty_window": 20},
    advice=Advice(speculation="--draft-model", cache="a --prompt-cache-size above 0"),
)

ENGINES: Mapping[str, Engine] = {
    engine.name: engine for engine in (TRANSFORMERS, VLLM, SGLANG, LLAMA_CPP, OLLAMA, MLX_LM)
}
