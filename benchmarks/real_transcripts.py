"""Honest and faulty bfloat16 transcripts of real models, judged as `losscheck audit` would."""

import functools
import json
import math
import time

from benchmarks.common import table, write_report
from benchmarks.real_samples import CACHE, DRAFTS, RUNS, Run, transcript
from losscheck.files import write_atomically
from losscheck.judges.judge import SampledJudge, merge
from losscheck.judges.options import Options
from losscheck.models.loading import ModelCopies

LINES_A_LOOK = 2
pair_of = functools.lru_cache(maxsize=2)(ModelCopies)


def judged(run: Run) -> dict:
    """The judge's sums and its verdict after each look, kept so that a run can be resumed."""
    path = CACHE / f"{run.key}.judged.json"
    if path.exists():
        return json.loads(path.read_text())
    pair, lines = pair_of(run.model, "cpu"), transcript(run)
    draft = pair_of(DRAFTS[run.model], "cpu").precise if run.resamples_from_p else None
    options = Options(dtype="bfloat16")
    judge = SampledJudge(
        target=pair.precise, low_precision=pair.at("bfloat16"), draft=draft, options=options
    )
    looks, done, started = [], 0, time.process_time()
    while done < len(lines):
        step = min(9, max(LINES_A_LOOK, done // 8))
        judge.add(lines[done : done + step])
        done += step
        looks.append([judge.tokens, judge.verdict, judge.findings()[0].details["log_e_value"]])
        if judge.verdict == "fail":
            break
    result = {"looks": looks, "part": judge.partial(), "seconds": time.process_time() - started}
    write_atomically(path, json.dumps(result))
    return result


def row(run: Run) -> list[str]:
    result = judged(run)
    distribution, *support = merge([result["part"]])
    looks, details = result["looks"], distribution.details
    first = next((tokens for tokens, verdict, _ in looks if verdict == looks[-1][1]), None)
    print(
        run.key,
        distribution.message,
        [each.message for each in support],
        result["seconds"],
        flush=True,
    )
    return [
        run.model.split("/")[1],
        run.name,
        f"{sum(len(line.token_ids) for line in transcript(run)):,}",
        looks[-1][1],
        "" if looks[-1][1] == "inconclusive" else f"{first:,}",
        f"{max(evidence for *_, evidence in looks) / math.log(10):.1f}",
        f"{details['temperature_floor']:.3f}",
        f"{support[0].details['outside']:,}" if support else "",
        distribution.cause or f"TV under {details.get('bound', math.nan):.3f}",
    ]


METHOD = """\
Each transcript holds lines of 100 tokens at a stated temperature of 1, from ten model-written
prompts. The sampler runs in bfloat16, a token at a time, with a cache and eager attention; the
judge's low-precision copy makes one pass with fused attention. The judge has alpha 1e-6,
reads every few hundred tokens, and stops at a fail. It is given the draft only for resampling
from p: DistilGPT-2, or SmolLM2-360M. Proof takes odds of 10^6.1.

A run takes about 45 minutes of one core, and resumes from the folder in `LOSSCHECK_BENCH_CACHE`
(by default, `losscheck-bench` in the temporary folder). Empty it after changing the judge."""

COLUMNS = [
    "Model",
    "Sampler",
    "Tokens written",
    "Verdict",
    "First reached at",
    "Highest log10 odds",
    "Floor, as a temperature",
    "Outside the filter",
    "Bound or cause",
]


def main() -> None:
    rows = [row(run) for run in RUNS]
    write_report("real-transcripts", "Real models in bfloat16", METHOD, table(COLUMNS, rows))


if __name__ == "__main__":
    main()
