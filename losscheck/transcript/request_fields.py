"""What each field of a saved request does to the output. One that is not listed may do anything."""

from collections.abc import Mapping
from typing import Any

# Those that hold further settings.
WRAPPERS = (
    *("generation_config", "generation_kwargs", "generate_kwargs", "gen_kwargs", "parameters"),
    *("sampling_params", "sampling_parameters", "options", "extra_body"),
)

ALIASES = {
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict"),
        "max_new_tokens",
    ),
    **dict.fromkeys(("stop_token_ids", "eos_token_id"), "eos_token_ids"),
    **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
    "min_tokens": "min_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "stop_strings": "stop",
    "temp": "temperature",
}

HARMLESS = frozenset(
    {
        # What was asked, which is read elsewhere, and who asked it.
        *("model", "prompt", "messages", "input_ids", "raw", "n", "num_return_sequences"),
        *("id", "rid", "request_id", "user", "metadata", "store", "service_tier", "priority"),
        *("timeout", "extra_headers", "extra_query", "safety_identifier", "keep_alive"),
        *("transformers_version", "_from_model_config", "_commit_hash"),
        # What the reply shows.
        *("stream", "stream_options", "echo", "logprobs", "top_logprobs", "prompt_logprobs"),
        *("n_probs", "post_sampling_probs", "timings_per_token", "response_fields", "detokenize"),
        *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
        *("no_stop_trim", "preserved_tokens", "chat_format", "reasoning_format", "output_kind"),
        *("reasoning_in_content", "include_reasoning", "separate_reasoning", "stream_reasoning"),
        *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
        *("top_logprobs_num", "logprob_start_len", "generation_prompt"),
        # How it is computed, which is what losscheck tests.
        *("cache_prompt", "cache_salt", "prompt_cache_key", "id_slot", "n_cache_reuse"),
        *("use_cache", "cache_implementation", "backend_sampling", "dtype", "device", "engine"),
        *("batch_size", "num_batch", "num_thread", "num_gpu", "main_gpu", "use_mmap", "num_ctx"),
        *("draft_model", "num_draft_tokens", "num_speculative_tokens", "assistant_model"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "prompt_lookup_num_tokens"),
        *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
        *("max_matching_ngram_size", "prediction", "n_keep", "num_keep", "n_discard"),
        *("bos_token_id", "pad_token_id", "max_length", "max_time", "renormalize_logits"),
        # Details of a step that another field switches on.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("grammar_lazy", "grammar_triggers", "guided_decoding_backend", "parallel_tool_calls"),
        *("length_penalty", "early_stopping", "low_memory", "remove_invalid_values"),
    }
)
HARMLESS_PREFIXES = ("return_", "speculative")

# The values at which a step is off. Null and an empty value are off for every field.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "tfs", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("num_beams", "num_beam_groups", "best_of", "guidance_scale"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability"), (0,)),
    **dict.fromkeys(("dry_multiplier", "top_a", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), (0,)),
    **dict.fromkeys(("penalty_alpha", "diversity_penalty", "n_indent"), (0,)),
    **dict.fromkeys(("use_beam_search", "token_healing", "watermark", "ignore_eos"), (False,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("do_sample", "add_generation_prompt"), (True,)),
    "continue_final_message": (False,),
    "min_keep": (0, 1),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}

# These never remove the best token, so they leave greedy output as it is.
SPARE_THE_BEST = frozenset(
    {"top_a", "top_n_sigma", "tfs_z", "tfs", "epsilon_cutoff", "eta_cutoff", "min_keep"}
)

# These only change what the model reads, which the prompt's ids show.
SHAPE_THE_PROMPT = frozenset(
    {
        *("chat_template", "chat_template_kwargs", "template", "system", "documents", "think"),
        *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
        *("reasoning_effort", "enable_thinking"),
    }
)
