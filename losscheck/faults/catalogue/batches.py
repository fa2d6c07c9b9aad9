"""The planted faults of engines that take `requests`."""

from losscheck.faults import batches
from losscheck.faults.catalogue.fault import Fault

_MIXED, _ROW_SEEDS = "batching[mixed settings]", "seeding[seeds in a batch]"
_TOGETHER = ("with 2 or more requests at once",)
_SEED_LEAKS = "a seed leaks between the rows"

FAULTS = {
    "batches.first_rows_temperature": Fault(
        "The first row's temperature serves the whole batch",
        batches.first_rows_temperature,
        _MIXED,
        options={"settings": ["temperature"]},
        cause="differ in temperature:",
        needs=_TOGETHER,
    ),
    "batches.top_k_of_another_row": Fault(
        "Rows move down when one leaves, and their top_k stays behind",
        batches.top_k_of_another_row,
        _MIXED,
        options={"settings": ["top_k"]},
        cause="differ in top_k:",
        needs=_TOGETHER,
    ),
    "batches.first_sampler_kept": Fault(
        "A running batch keeps the top_p of the request that began it",
        batches.first_sampler_kept,
        _MIXED,
        options={"settings": ["top_p"]},
        cause="differ in top_p:",
        needs=_TOGETHER,
    ),
    "batches.greedy_row_divided_by_zero": Fault(
        "Beside a sampled row, a greedy one is divided by its temperature of 0",
        batches.greedy_row_divided_by_zero,
        _MIXED,
        options={"settings": ["temperature"]},
        cause="differ in temperature:",
        needs=_TOGETHER,
    ),
    "batches.unseeded_noise_unwritten": Fault(
        "In a batch with seeded rows, the others' noise is never written",
        batches.unseeded_noise_unwritten,
        "batching[seeded and unseeded]",
        options={"settings": ["seed"]},
        cause="differ in having a seed",
        needs=_TOGETHER,
    ),
    "batches.slot_not_cleared": Fault(
        "A slot keeps the penalty counts of the request that held it before",
        batches.slot_not_cleared,
        "batching[greedy mixed settings]",
        options={"settings": ["temperature", "presence_penalty"]},
        cause="even with equal settings",
        needs=_TOGETHER,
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
        cause="the draft's logprob",
    ),
    "batches.accepted_logprob_zero": Fault(
        "An accepted draft reports a logprob of 0.0",
        batches.accepted_logprob_zero,
        "logprobs[returned]",
        cause="a placeholder of 0.0",
    ),
}
