"""Four faults, each planted in a bfloat16 run of the default pair: all must fail."""

from collections import Counter

from benchmarks.common import table, write_report
from benchmarks.greedy_runs import LARGE, SMALL, greedy_run
from losscheck.faults import greedy
from losscheck.judges.greedy.compare import compare
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.rounding import Precision
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import ModelCopies
from losscheck.report import worst

BUDGET, DTYPE = 48, "bfloat16"
FAULTS = "losscheck/faults/greedy.py"
# Each candidate, and its number of prompts. Only its rate gives a lenient verifier away.
CANDIDATES = {
    "reference": 4,
    f"{FAULTS}:stale_cache": 4,
    f"{FAULTS}:position_off_by_one": 4,
    f"{FAULTS}:unverified_draft": 4,
    f"{FAULTS}:lenient_verifier": 20,
}


def main() -> None:
    model, draft = ModelCopies(LARGE), ModelCopies(SMALL)
    scorer, rows = GreedyScorer(model), []
    plain = greedy_run("plain", model, DTYPE, range(max(CANDIDATES.values())), BUDGET)
    for spec, prompts in CANDIDATES.items():
        candidate = greedy_run(spec, model, DTYPE, range(prompts), BUDGET, draft)
        pairs = list(zip(plain[:prompts], candidate, strict=True))
        judgement = compare(pairs, scorer, Precision(resolve_dtype(DTYPE)))
        found = {finding.scenario: finding for finding in judgement.findings}
        causes = Counter(divergence.cause for divergence in judgement.divergences)
        rate = found["candidate leniency"].details if "candidate leniency" in found else None
        rows.append(
            [
                f"`{spec.rpartition(':')[2]}`",
                prompts * BUDGET,
                ", ".join(f"{count} {cause}" for cause, count in causes.most_common()) or "none",
                found["candidate"].details["faults"],
                f"{rate['taken']} of {rate['chances']}: {found['candidate leniency'].verdict}"
                if rate
                else "",
                found["baseline"].verdict,
                worst(finding.verdict for finding in judgement.findings),
            ]
        )
        print(rows[-1], rate, flush=True)
    columns = ["Candidate", "Tokens", "First divergences", "Tokens that are faults"]
    write_report(
        "greedy-faults",
        "Planted greedy faults fail",
        table([*columns, "Unlikely runners-up taken", "Baseline", "Verdict"], rows),
        f"SmolLM2-360M-Instruct with the 135M as its draft, in {DTYPE}, against `plain`; {BUDGET} "
        "new tokens for each of the first prompts of fixtures/prompts.txt, at alpha 1e-6. "
        f"`reference` is the honest control. The faults are in {FAULTS}; the lenient verifier "
        f"accepts any draft within {greedy.LENIENCY} nats of the best token.",
    )


if __name__ == "__main__":
    main()
