"""Honest half-precision runs with real divergences: none may be called a fault."""

from collections import Counter

import numpy as np

from benchmarks.common import table, write_report
from benchmarks.greedy_runs import PROMPTS, SMALL, greedy_run, short
from losscheck.judges.greedy.compare import compare
from losscheck.judges.greedy.explain import VERDICTS
from losscheck.judges.greedy.outputs import output_of
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.rounding import Precision
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import ModelCopies
from losscheck.report import worst

BATCH, BUDGET = 20, 48
# The target, its draft (None: a blurred copy), the dtype, and the divergences after which it stops.
GROUPS = [
    (SMALL, None, "bfloat16", 55),
    ("gpt2", "distilgpt2", "bfloat16", 35),
    (SMALL, None, "float16", 5),
    ("gpt2", "distilgpt2", "float16", 5),
]


def measure(name: str, draft_name: str | None, dtype: str, wanted: int) -> tuple[Counter, list]:
    model, draft = ModelCopies(name), ModelCopies(draft_name) if draft_name else None
    pairs = []
    for start in range(0, len(PROMPTS), BATCH):
        prompts = range(start, start + BATCH)
        plain = greedy_run("plain", model, dtype, prompts, BUDGET)
        pairs += zip(
            plain, greedy_run("reference", model, dtype, prompts, BUDGET, draft), strict=True
        )
        if sum(first.token_ids != second.token_ids for first, second in pairs) >= wanted:
            break
    scorer, precision = GreedyScorer(model), Precision(resolve_dtype(dtype))
    judgement = compare(pairs, scorer, precision)
    outputs = [output_of(0, generation, model, "") for pair in pairs for generation in pair]
    assessed, noise = scorer.assess(outputs, precision)
    causes = Counter(divergence.cause for divergence in judgement.divergences)
    row = [
        short(model),
        dtype,
        len(pairs),
        causes.total(),
        *(causes[cause] for cause in VERDICTS),
        f"{noise.deviation:.2g}",
        f"{np.median([one.allowances for one in assessed]):.2g}",
        f"{max(one.gaps.max() for one in assessed):.2g}",
        f"{max((one.gaps / one.allowances).max() for one in assessed):.2f}",
        worst(finding.verdict for finding in judgement.findings),
    ]
    print(row, [finding.details for finding in judgement.findings], flush=True)
    return causes, row


def main() -> None:
    results = [measure(*group) for group in GROUPS]
    causes = sum((causes for causes, _ in results), Counter())
    total, harmless = causes.total(), causes["tie"] + causes["rounding"]
    columns = ["Model", "dtype", "Prompts", "Diverge", *VERDICTS]
    columns += ["Noise", "Median allowance", "Largest gap", "Largest gap / allowance", "Verdict"]
    write_report(
        "greedy-honest",
        "Honest divergences are explained",
        f"Of {total} divergences, {harmless} ({harmless / total:.0%}) are called `tie` or "
        f"`rounding`, {causes['unknown']} `unknown` and {causes['fault']} `fault`. The target is "
        "at least 100 divergences, none a fault and 95% explained.",
        table(columns, [row for _, row in results]),
        f"`plain` against `reference`, {BUDGET} new tokens for each prompt of "
        f"fixtures/prompts.txt, in padded batches of {BATCH}, until enough have diverged. A "
        "blurred copy drafts for SmolLM2, and DistilGPT-2 for GPT-2. Noise, allowance and gap are "
        "in nats, over every token of both sides; a gap is a fault at twice its allowance. The "
        "verdict includes the test for leniency.",
    )


if __name__ == "__main__":
    main()
