"""Audit llama.cpp's real server. Install it first: bash engines/llamacpp.sh --install-only

Each run's report is kept under .engines/, so that a rerun repeats only those that are missing.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks.common import table, write_report
from engines.llamacpp_cases import HOME, MODEL, SERVERS, audited, diagnosed
from losscheck.files import write_atomically
from losscheck.report import Report, worst

AUDITS = ("unpermuted", "plain", "speculative")
DIAGNOSES = {"with `--model`": {"model": MODEL}, "with no model": {}}


def kept(name: str, run: Callable[[], Report]) -> Report:
    path = HOME / "reports" / f"{name}.json"
    if not path.exists():
        write_atomically(path, run().model_dump_json())
    return Report.model_validate_json(path.read_text())


def not_passing(report: Report) -> str:
    others = [f"{each.label}: {each.verdict}" for each in report.findings if each.verdict != "pass"]
    return "; ".join(others) or "none"


def audit_row(name: str, report: Report) -> list[object]:
    distribution = next(each for each in report.findings if each.label == "distribution")
    values = next(each for each in report.findings if each.label == "logprobs[values]")
    bound = distribution.details.get("bound")
    return [
        f"{name} (`{SERVERS[name]}`)",
        f"**{report.verdict}**",
        not_passing(report),
        f"{distribution.details['tokens']:,}",
        f"{bound:.3f}" if bound else "",
        f"{values.details['mean_error']:.2g}",
    ]


def diagnosis_row(name: str, report: Report) -> list[object]:
    causes = Counter(divergence.cause for divergence in report.divergences)
    margins = [divergence.margin for divergence in report.divergences if divergence.margin]
    return [
        name,
        f"**{worst(each.verdict for each in report.findings if each.check == 'greedy')}**",
        not_passing(report),
        len(report.divergences),
        ", ".join(f"{count} {cause}" for cause, count in causes.items()),
        f"{max(margins):.2g}" if margins else "",
    ]


def main() -> None:
    audits = [audit_row(name, kept(name, partial(audited, name))) for name in AUDITS]
    diagnoses = [
        diagnosis_row(name, kept(f"diagnose {number}", partial(diagnosed, **options)))
        for number, (name, options) in enumerate(DIAGNOSES.items())
    ]
    write_report(
        "llamacpp",
        "llama.cpp's server",
        f"Build 9222 from conda-forge, on one thread, serving {MODEL}. Install it with "
        "`bash engines/llamacpp.sh --install-only`.",
        "## Audits\n\n`losscheck audit URL --model MODEL`, with default options. The unpermuted "
        "conversion is broken on purpose: it leaves out the reordering of the q and k weights.",
        table(
            [
                "Server",
                "Verdict",
                "Findings that do not pass",
                "Sampled tokens",
                "TV ruled out",
                "Mean logprob error",
            ],
            audits,
        ),
        "## Q8_0 with 40 drafts against Q8_0 with none\n\n`losscheck diagnose --baseline URL "
        "--candidate URL`, with default options: 8 prompts of up to 64 greedy tokens. The "
        "logprobs fail for [a known fault](../docs/engines.md#llamacpp) under speculation.",
        table(
            [
                "Judged",
                "`greedy`",
                "Findings that do not pass",
                "Outputs that differ",
                "Causes",
                "Largest margin",
            ],
            diagnoses,
        ),
    )


if __name__ == "__main__":
    main()
