"""The planted faults of verifiers, for chains and for trees."""

from losscheck.faults import verifiers
from losscheck.faults.catalogue.fault import FROM_P, LEAK, PLAIN, SHARED, Fault

_SIBLINGS = "distribution[two siblings]"

FAULTS = {
    "verifiers.resample_from_p": Fault(
        "After a rejection, samples from p and not from the residual",
        verifiers.resample_from_p,
        PLAIN,
        cause=FROM_P,
    ),
    "verifiers.bonus_from_previous_row": Fault(
        "Draws the bonus token from the previous position's row",
        verifiers.bonus_from_previous_row,
        PLAIN,
        cause="the previous position's row",
    ),
    "verifiers.resample_from_next_row": Fault(
        "After a rejection, samples from the next position's row",
        verifiers.resample_from_next_row,
        PLAIN,
        cause="the next position's row",
    ),
    "verifiers.coin_fixed_at_zero": Fault(
        "The coin is always 0, so every draft is accepted",
        verifiers.coin_fixed_at_zero,
        PLAIN,
        cause=LEAK,
    ),
    "verifiers.logits_as_probabilities": Fault(
        "Takes the ratio of logits", verifiers.logits_as_probabilities, PLAIN, cause=LEAK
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
        PLAIN,
        cause=LEAK,
    ),
    "verifiers.coin_shared_by_rows": Fault(
        "The rows of a batch share their coins",
        verifiers.coin_shared_by_rows,
        "batching[independence]",
        cause=SHARED,
    ),
    "verifiers.coin_shared_by_positions": Fault(
        "One coin serves every position of a row",
        verifiers.coin_shared_by_positions,
        PLAIN,
        cause=LEAK,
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
        PLAIN,
        cause=LEAK,
    ),
    "verifiers.understated_q": Fault(
        "Verifies against a q that is 0.3% too low, and so accepts too often",
        verifiers.understated_q,
        "distribution[faint residual]",
        cause="accepted more often than sum(min(p, q))",
    ),
    "verifiers.wrong_path_for_views": Fault(
        "The path for rows that are not contiguous resamples from p",
        verifiers.wrong_path_for_views,
        "distribution[not contiguous]",
        cause=FROM_P,
        needs=("with rows that are not contiguous",),
    ),
    "verifiers.wrong_path_for_bfloat16": Fault(
        "The path for bfloat16 resamples from p",
        verifiers.wrong_path_for_bfloat16,
        "distribution[bfloat16]",
        cause=FROM_P,
        needs=("in bfloat16",),
    ),
    "trees.top_k_children_as_samples": Fault(
        "Treats the top-k children as samples from q",
        verifiers.siblings_as_independent,
        _SIBLINGS,
        options={"children": "top_k"},
        cause="right for siblings that are drawn with replacement",
    ),
    "trees.siblings_as_independent": Fault(
        "Verifies siblings drawn without replacement as independent draws",
        verifiers.siblings_as_independent,
        _SIBLINGS,
        options={"children": "without_replacement"},
        cause="right for siblings that are drawn with replacement",
    ),
    "trees.p_not_updated": Fault(
        "Does not update p after a rejected sibling",
        verifiers.p_not_updated,
        _SIBLINGS,
        cause=FROM_P,
    ),
}
