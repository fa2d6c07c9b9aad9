"""The planted faults of samplers."""

from losscheck.faults import samplers
from losscheck.faults.catalogue.fault import PLAIN, SHARED, Fault

FAULTS = {
    "samplers.float16_noise": Fault(
        "float16 noise underflows to 0, and a masked token wins",
        samplers.float16_noise,
        "support[131,073 tokens]",
        cause="a token whose logit is -inf is drawn",
        needs=("with a large vocabulary",),
    ),
    "samplers.bfloat16_cumulative_sum": Fault(
        "A bfloat16 cumulative sum loses the tail",
        samplers.bfloat16_cumulative_sum,
        "distribution[GPT-2]",
        cause="the cumulative sum is taken in bfloat16",
    ),
    "samplers.bfloat16_softmax": Fault(
        "Takes the softmax in bfloat16",
        samplers.bfloat16_softmax,
        PLAIN,
        cause="the softmax is taken in bfloat16",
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
        cause=SHARED,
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
        cause="differ in top_k:",
    ),
    "samplers.greedy_row_divided_by_zero": Fault(
        "Beside a sampled row, a greedy one is divided by its temperature of 0",
        samplers.greedy_row_divided_by_zero,
        "support[mixed settings]",
        cause="differ in temperature:",
    ),
}
