"""The planted faults in the loop around a verifier."""

from losscheck.faults import loops
from losscheck.faults.catalogue.fault import FROM_P, LEAK, PLAIN, Fault

FAULTS = {
    "loops.resample_from_p": Fault(
        "After a rejection, samples from p and not from the residual",
        loops.resample_from_p,
        PLAIN,
        cause=FROM_P,
    ),
    "loops.argmax_drafts": Fault(
        "Drafts by argmax, and verifies against the soft q",
        loops.argmax_drafts,
        PLAIN,
        cause="chosen by argmax, but verified against the soft q",
    ),
    "loops.unfiltered_q": Fault(
        "Drafts after top-k, and verifies against the unfiltered q",
        loops.unfiltered_q,
        "distribution[top_k]",
        cause="verified against the unprocessed q",
        needs=("with top_k",),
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
        PLAIN,
        cause="chosen or verified by argmax",
    ),
    "loops.ratio_test_when_greedy": Fault(
        "Runs greedy decoding through the random ratio test",
        loops.ratio_test_when_greedy,
        "greedy[greedy]",
        cause="drafts that the target rules out are accepted",
        needs=("with greedy requests",),
    ),
    "loops.temperature_ignored": Fault(
        "Ignores the temperature when verifying",
        loops.temperature_ignored,
        "distribution[temperature]",
        cause="temperature is ignored",
        needs=("with a temperature other than 1",),
    ),
    "loops.penalty_ignored": Fault(
        "Ignores the repetition penalty when verifying",
        loops.penalty_ignored,
        "distribution[repetition_penalty]",
        cause="repetition_penalty is ignored",
        needs=("with repetition_penalty",),
    ),
    "loops.counts_rejected_drafts": Fault(
        "The penalties count rejected drafts",
        loops.counts_rejected_drafts,
        "distribution[frequency_penalty]",
        cause="only with frequency_penalty",
    ),
    "loops.first_draft_unverified": Fault(
        "Never verifies the first draft token", loops.first_draft_unverified, PLAIN, cause=LEAK
    ),
    "loops.no_rollback": Fault(
        "Rejected drafts stay in the cache", loops.no_rollback, PLAIN, cause="the cache still held"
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
        needs=("when the prompts of a batch differ in length",),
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
        needs=("with top_k",),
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
        cause="only in the last row",
        needs=("with 2 or more requests at once",),
    ),
    "loops.lone_token_doubled": Fault(
        "A prompt of one token is read twice",
        loops.lone_token_doubled,
        "greedy[prompt of 1]",
        cause="the target saw 1 token twice",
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
        needs=("with repetition_penalty", "with presence_penalty", "with frequency_penalty"),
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
}
