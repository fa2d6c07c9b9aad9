"""Each planted fault of a verifier, a loop or a sampler, and where it must be caught."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from losscheck.faults import batches, loops, samplers, targets, verifiers


@dataclass(frozen=True)
class Fault:
    mechanism: str
    subject: Callable[..., Any]
    caught_by: str  # one finding that must show it; others may too
    verdict: str = "fail"
    # What the subject is, and never how hard to look.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Words of the cause that the finding must name. None: it must name no cause.
    cause: str | None = field(default=None, kw_only=True)


_PLAIN, _SIBLINGS = "distribution[plain]", "distribution[two siblings]"
_FROM_P = "drawn from p, not from max(p - q, 0)"
_LEAK = "accepted without a fair test"
_SHARED = "the rows of a batch share a coin or a noise vector"
_MIXED, _ROW_SEEDS = "batching[mixed settings]", "seeding[seeds in a batch]"
_SEED_LEAKS = "a seed leaks between the rows"

CATALOGUE: Mapping[str, Fault] = {
    "verifiers.resample_from_p": Fault(
        "After a rejection, samples from p and not from the residual",
        verifiers.resample_from_p,
        _PLAIN,
        cause=_FROM_P,
    ),
    "verifiers.bonus_from_previous_row": Fault(
        "Draws the bonus token from the previous position's row",
        verifiers.bonus_from_previous_row,
        _PLAIN,
        cause="the previous position's row",
    ),
    "verifiers.resample_from_next_row": Fault(
        "After a rejection, samples from the next position's row",
        verifiers.resample_from_next_row,
        _PLAIN,
        cause="the next position's row",
    ),
    "verifiers.coin_fixed_at_zero": Fault(
        "The coin is always 0, so every draft is accepted",
        verifiers.coin_fixed_at_zero,
        _PLAIN,
        cause=_LEAK,
    ),
    "verifiers.logits_as_probabilities": Fault(
        "Takes the ratio of logits", verifiers.logits_as_probabilities, _PLAIN, cause=_LEAK
    ),
    "verifiers.accepts_at_equality": Fault(
        "`u <= p/q` accepts a token of probability 0 when u is 0",
        verifiers.accepts_at_equality,
        "support[extremes]",
        "warning",
        cause="admits p = 0",
    ),
    "verifiers.unguarded_residual": Fault(
        "An empty residual or a NaN row yields token 0",
        verifiers.unguarded_residual,
        "support[broken rows]",
        "warning",
        cause="an empty or NaN row",
    ),
    "verifiers.padding_reads_neighbour": Fault(
        "Short drafts padded with -1 read a neighbouring row",
        verifiers.padding_reads_neighbour,
        "length[ragged batch]",
        cause="padding is taken for tokens",
    ),
    "verifiers.typical_acceptance": Fault(
        "Accepts any token above an entropy threshold",
        verifiers.typical_acceptance,
        _PLAIN,
        cause=_LEAK,
    ),
    "verifiers.coin_shared_by_rows": Fault(
        "The rows of a batch share their coins",
        verifiers.coin_shared_by_rows,
        "batching[independence]",
        cause=_SHARED,
    ),
    "verifiers.coin_shared_by_positions": Fault(
        "One coin serves every position of a row",
        verifiers.coin_shared_by_positions,
        _PLAIN,
        cause=_LEAK,
    ),
    "verifiers.ring_of_coins": Fault(
        "The fifth draft reuses the coin of the first",
        verifiers.ring_of_coins,
        "distribution[certain drafts]",
        cause="only with 5 or more drafts",
    ),
    "verifiers.last_row_resamples_from_p": Fault(
        "Only the last row of a batch resamples from p",
        verifiers.last_row_resamples_from_p,
        "distribution[each row]",
        cause="only in the last row",
    ),
    "verifiers.leak_of_1e_4": Fault(
        "Keeps 1 in 10,000 of the drafts that it should reject",
        verifiers.leak_of_1e_4,
        _PLAIN,
        cause=_LEAK,
    ),
    "verifiers.understated_q": Fault(
        "Verifies against a q that is 0.3% too low, and so accepts too often",
        verifiers.understated_q,
        "distribution[faint residual]",
        cause=None,
    ),
    "trees.top_k_children_as_samples": Fault(
        "Treats the top-k children as samples from q",
        verifiers.siblings_as_independent,
        _SIBLINGS,
        options={"children": "top_k"},
        cause=None,
    ),
    "trees.siblings_as_independent": Fault(
        "Verifies siblings drawn without replacement as independent draws",
        verifiers.siblings_as_independent,
        _SIBLINGS,
        options={"children": "without_replacement"},
        cause="only with 2 or more siblings",
    ),
    "trees.p_not_updated": Fault(
        "Does not update p after a rejected sibling",
        verifiers.p_not_updated,
        _SIBLINGS,
        cause=_FROM_P,
    ),
    "loops.resample_from_p": Fault(
        "After a rejection, samples from p and not from the residual",
        loops.resample_from_p,
        _PLAIN,
        cause=_FROM_P,
    ),
    "loops.argmax_drafts": Fault(
        "Drafts by argmax, and verifies against the soft q",
        loops.argmax_drafts,
        _PLAIN,
        cause="chosen by argmax, but verified against the soft q",
    ),
    "loops.unfiltered_q": Fault(
        "Drafts after top-k, and verifies against the unfiltered q",
        loops.unfiltered_q,
        "distribution[top_k]",
        cause="verified against the unprocessed q",
    ),
    "loops.shared_gumbel": Fault(
        "The draft and the residual draw share one noise vector",
        loops.shared_gumbel,
        "distribution[residual]",
        cause="share their noise",
    ),
    "loops.argmax_verifier": Fault(
        "Verifies by argmax at any temperature",
        loops.argmax_verifier,
        _PLAIN,
        cause="chosen or verified by argmax",
    ),
    "loops.ratio_test_when_greedy": Fault(
        "Runs greedy decoding through the random ratio test",
        loops.ratio_test_when_greedy,
        "greedy[greedy]",
        cause="drafts that the target rules out are accepted",
    ),
    "loops.temperature_ignored": Fault(
        "Ignores the temperature when verifying",
        loops.temperature_ignored,
        "distribution[temperature]",
        cause="temperature is ignored",
    ),
    "loops.penalty_ignored": Fault(
        "Ignores the repetition penalty when verifying",
        loops.penalty_ignored,
        "distribution[repetition_penalty]",
        cause="repetition_penalty is ignored",
    ),
    "loops.counts_rejected_drafts": Fault(
        "The penalties count rejected drafts",
        loops.counts_rejected_drafts,
        "distribution[frequency_penalty]",
        cause="only with frequency_penalty",
    ),
    "loops.first_draft_unverified": Fault(
        "Never verifies the first draft token", loops.first_draft_unverified, _PLAIN, cause=_LEAK
    ),
    "loops.no_rollback": Fault(
        "Rejected drafts stay in the cache", loops.no_rollback, _PLAIN, cause="the cache still held"
    ),
    "loops.one_position_a_step": Fault(
        "Positions advance wrongly after a step of several tokens",
        loops.one_position_a_step,
        "greedy[greedy]",
        cause="too low",
    ),
    "loops.padding_counted": Fault(
        "Left-padded rows share a position",
        loops.padding_counted,
        "batching[greedy ragged batch]",
        cause="too high; only with 2 or more requests at once",
    ),
    "loops.stop_at_end_of_block": Fault(
        "Tests only a block's last token for a stop",
        loops.stop_at_end_of_block,
        "stopping[stops]",
        cause="only at the end of a block",
    ),
    "loops.draft_not_capped": Fault(
        "Does not cap the draft by the remaining budget",
        loops.draft_not_capped,
        "length[budgets]",
        cause="not capped by the budget",
    ),
    "loops.hidden_top_k": Fault(
        "Applies top_k=50 when none is asked for",
        loops.hidden_top_k,
        "distribution[wide vocabulary]",
        cause="no token beyond the best 50",
    ),
    "loops.top_k_capped": Fault(
        "Cuts a top_k above 1,024 down to that",
        loops.top_k_capped,
        "distribution[wide filters]",
        cause="a filter",
    ),
    "loops.ring_of_coins": Fault(
        "The fifth draft reuses the coin of the first",
        loops.ring_of_coins,
        "distribution[six drafts]",
        cause="only with num_draft_tokens of 5 or more",
    ),
    "loops.last_row_resamples_from_p": Fault(
        "Only the last row of a batch resamples from p",
        loops.last_row_resamples_from_p,
        "batching[each row]",
        cause="or more requests at once",
    ),
    "loops.chunked_prefill": Fault(
        "A prefill in chunks of 64 loses a token at each seam",
        loops.chunked_prefill,
        "greedy[long prompts]",
        cause="only past 64 prompt tokens",
    ),
    "loops.penalty_window": Fault(
        "The penalties see only the last 64 tokens of the output",
        loops.penalty_window,
        "greedy[long penalties]",
        cause="only past 64 new tokens",
    ),
    "loops.stop_without_backtracking": Fault(
        "Misses a stop sequence that begins inside a failed match",
        loops.stop_without_backtracking,
        "stopping[overlapping stops]",
        cause="only with stop_sequences",
    ),
    "loops.seed_ignored": Fault(
        "Ignores the request's seed",
        loops.seed_ignored,
        "seeding[same seed]",
        cause="the seed is ignored",
    ),
    "loops.one_unseeded_stream": Fault(
        "Unseeded requests repeat one stream",
        loops.one_unseeded_stream,
        "seeding[no seed]",
        cause="repeat one random stream",
    ),
    "loops.tiny_temperature": Fault(
        "Imitates greedy by a tiny temperature, so ties are sampled",
        loops.tiny_temperature,
        "greedy[greedy ties]",
        "warning",
        cause="sampling at a tiny temperature",
    ),
    "targets.state_not_rolled_back": Fault(
        "Rollback crops keys and values, and leaves the recurrent state",
        targets.state_not_rolled_back,
        "greedy[hybrid: long prompts]",
        options={"families": ["hybrid"]},
        cause=None,
    ),
    "targets.ring_overwritten": Fault(
        "Rejected drafts overwrite the oldest slots of a sliding window",
        targets.ring_overwritten,
        "greedy[window: long prompts]",
        options={"families": ["window"]},
        cause="the sliding window had lost",
    ),
    "targets.one_expert_for_blocks": Fault(
        "A pass over several tokens routes each to one expert",
        targets.one_expert_for_blocks,
        "greedy[moe: long prompts]",
        options={"families": ["moe"]},
        cause="wrong logits for the right token at the right position",
    ),
    "targets.positions_wrap": Fault(
        "Positions wrap at 4,096",
        targets.positions_wrap,
        "greedy[very long prompts]",
        cause="positions are 4,096 too low",
    ),
    "targets.late_rows_shifted": Fault(
        "After 4,096 sampled tokens, drafts are verified against the wrong rows",
        targets.late_rows_shifted,
        "distribution[very long, sampled]",
        cause=None,
    ),
    "targets.head_bonus_from_previous_row": Fault(
        "After all 8 drafts of a head, the bonus token comes from the row before",
        targets.head_bonus_from_previous_row,
        "greedy[greedy]",
        cause="only the bonus token, after a full acceptance, is wrong",
    ),
    "targets.cut_to_the_draft": Fault(
        "The target's rows are cut to the draft's smaller vocabulary",
        targets.cut_to_the_draft,
        "greedy[smaller draft, greedy]",
        options={"smaller_draft": True},
        cause=None,
    ),
    "samplers.float16_noise": Fault(
        "float16 noise underflows to 0, and a masked token wins",
        samplers.float16_noise,
        "support[131,073 tokens]",
        cause=None,
    ),
    "samplers.bfloat16_cumulative_sum": Fault(
        "A bfloat16 cumulative sum loses the tail",
        samplers.bfloat16_cumulative_sum,
        "distribution[GPT-2]",
        cause=None,
    ),
    "samplers.bfloat16_softmax": Fault(
        "Takes the softmax in bfloat16", samplers.bfloat16_softmax, _PLAIN, cause=None
    ),
    "samplers.unseeded_noise_unwritten": Fault(
        "In a batch with seeded rows, the others' noise is never written",
        samplers.unseeded_noise_unwritten,
        "distribution[seeded and unseeded]",
        cause="only when seeded and unseeded rows run together",
    ),
    "samplers.last_row_untempered": Fault(
        "Only the last row of a batch ignores the temperature",
        samplers.last_row_untempered,
        "distribution[each row]",
        cause="only in the last row",
    ),
    "samplers.noise_shared_by_rows": Fault(
        "The rows of a batch share one noise vector",
        samplers.noise_shared_by_rows,
        "batching[independence]",
        cause=_SHARED,
    ),
    "samplers.top_p_drops_the_crossing_token": Fault(
        "top_p drops the token that reaches the threshold",
        samplers.top_p_drops_the_crossing_token,
        "distribution[top_p]",
        cause="only with top_p",
    ),
    "samplers.top_k_of_another_row": Fault(
        "A row's top_k is read at another row's index",
        samplers.top_k_of_another_row,
        "support[mixed settings]",
        cause=None,
    ),
    "samplers.greedy_row_divided_by_zero": Fault(
        "Beside a sampled row, a greedy one is divided by its temperature of 0",
        samplers.greedy_row_divided_by_zero,
        "support[mixed settings]",
        cause=None,
    ),
    "batches.first_rows_temperature": Fault(
        "The first row's temperature serves the whole batch",
        batches.first_rows_temperature,
        _MIXED,
        options={"settings": ["temperature"]},
        cause="differ in temperature:",
    ),
    "batches.top_k_of_another_row": Fault(
        "Rows move down when one leaves, and their top_k stays behind",
        batches.top_k_of_another_row,
        _MIXED,
        options={"settings": ["top_k"]},
        cause="differ in top_k:",
    ),
    "batches.first_sampler_kept": Fault(
        "A running batch keeps the top_p of the request that began it",
        batches.first_sampler_kept,
        _MIXED,
        options={"settings": ["top_p"]},
        cause="differ in top_p:",
    ),
    "batches.greedy_row_divided_by_zero": Fault(
        "Beside a sampled row, a greedy one is divided by its temperature of 0",
        batches.greedy_row_divided_by_zero,
        _MIXED,
        options={"settings": ["temperature"]},
        cause="differ in temperature:",
    ),
    "batches.unseeded_noise_unwritten": Fault(
        "In a batch with seeded rows, the others' noise is never written",
        batches.unseeded_noise_unwritten,
        "batching[seeded and unseeded]",
        options={"settings": ["seed"]},
        cause="differ in having a seed",
    ),
    "batches.slot_not_cleared": Fault(
        "A slot keeps the penalty counts of the request that held it before",
        batches.slot_not_cleared,
        "batching[greedy mixed settings]",
        options={"settings": ["temperature", "presence_penalty"]},
        cause="even with equal settings",
    ),
    "batches.generators_not_moved": Fault(
        "Rows move down when one leaves, and their generators stay behind",
        batches.generators_not_moved,
        _ROW_SEEDS,
        cause=_SEED_LEAKS,
    ),
    "batches.one_global_seed": Fault(
        "Each request seeds the one generator that all share",
        batches.one_global_seed,
        _ROW_SEEDS,
        cause=_SEED_LEAKS,
    ),
    "batches.drafts_logprob": Fault(
        "An accepted draft reports the draft's logprob",
        batches.drafts_logprob,
        "logprobs[returned]",
        cause=None,
    ),
    "batches.accepted_logprob_zero": Fault(
        "An accepted draft reports a logprob of 0.0",
        batches.accepted_logprob_zero,
        "logprobs[returned]",
        cause="a placeholder of 0.0",
    ),
}
