"""Exact checks of transformers. engines/transformers_releases.sh installs the old releases."""

from functools import partial

import losscheck
from benchmarks.common import table, write_report
from engines.transformers_scenarios import RELEASES, SCENARIOS, check_scenario, measure, results_on
from examples.transformers_faults import guidance, other_tokenizer, stopping_criteria
from losscheck.subjects.transformers_generate import assisted

SUBJECTS = {"assisted": "assistant", "prompt_lookup": "prompt lookup"}


def verdict_of(findings):
    failed = [
        check for check, f in findings.items() if check != "seconds" and f["verdict"] != "pass"
    ]
    return f"**{findings[failed[0]]['verdict']}** ({', '.join(failed)})" if failed else "pass"


def row(findings):
    finding = findings["distribution"]
    details = finding["details"]
    return [
        verdict_of(findings),
        finding["method"],
        f"{details['tv']:.2g}",
        details.get("paths", ""),
        f"{findings['seconds']:.1f}",
    ]


def current_release(result):
    rows = [
        [label, name, *row(result[subject][name])]
        for subject, label in SUBJECTS.items()
        for name in SCENARIOS
    ]
    for weight in (0.999, 0.9999):
        findings = check_scenario(partial(assisted, assistant_ensemble_weight=weight), "plain")
        rows.append([f"`assistant_ensemble_weight={weight}`", "plain", *row(findings)])
    return table(["Subject", "Scenario", "Verdict", "Method", "TV", "Paths", "CPU seconds"], rows)


def releases(results):
    rows = []
    for result in results:
        for subject, label in SUBJECTS.items():
            scenarios = result[subject]
            distributions = [findings["distribution"] for findings in scenarios.values()]
            verdicts = {name: verdict_of(findings) for name, findings in scenarios.items()}
            failing = {name: verdict for name, verdict in verdicts.items() if verdict != "pass"}
            rows.append(
                [
                    result["release"],
                    label,
                    f"{len(verdicts) - len(failing)} of {len(verdicts)}",
                    ", ".join(dict.fromkeys(failing.values())),
                    sum(distribution["method"] == "exact" for distribution in distributions),
                    f"{max(distribution['details']['tv'] for distribution in distributions):.2g}",
                    f"{max(findings['seconds'] for findings in scenarios.values()):.1f}",
                    distributions[0]["cause"] or "",
                ]
            )
    columns = ["Release", "Subject", "Pass", "Otherwise", "Exact", "Largest TV", "Slowest, CPU s"]
    return table([*columns, "Cause named in `plain`"], rows)


def outcome(report: losscheck.Report) -> str:
    distance = report.findings[0].details.get("tv")
    return report.verdict + ("" if distance is None else f", TV {distance:.2g}")


def faults():
    pairs = [
        ("Assistant with another tokenizer", other_tokenizer, "faulty", "cured"),
        ("`guidance_scale=2`, assistant", guidance, "faulty", "cured"),
        ("`guidance_scale=2`, prompt lookup", guidance, "faulty_lookup", "cured_lookup"),
        ("Custom stopping criterion", stopping_criteria, "faulty", "cured"),
    ]
    rows = [
        [label, *(outcome(example.check(getattr(example, name))) for name in names)]
        for label, example, *names in pairs
    ]
    return table(["Path", "As released", "With the cause removed"], rows)


def main():
    current = measure()
    every = [*map(results_on, RELEASES), current]
    write_report(
        "exact-transformers",
        "Exact checks of transformers",
        "Each row is a scenario of `check_decoder` on the unmodified `generate`, with toy models "
        "of 3 or 4 tokens, 3 new tokens and up to 2 drafts a round. TV is the total variation "
        "between the enumerated distribution of whole outputs and the target's; 1e-5 is "
        "allowed. The time "
        "is that of the whole scenario, its confirming sample included.",
        f"## Release {current['release']}",
        current_release(current),
        "## The same adapter on other releases",
        releases(every),
        "Some releases of prompt lookup give an empty output after a prompt that ends with EOS. "
        "The sampled scenario `stops` sends such prompts.",
        table(
            ["Release", "`stopping[stops]` on prompt lookup"],
            [[each["release"], each["stops"]["verdict"]] for each in every],
        ),
        f"## Faults in {current['release']}",
        "See [docs/engines.md](../docs/engines.md) for the causes.",
        faults(),
    )


if __name__ == "__main__":
    main()
