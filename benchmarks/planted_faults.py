"""Every planted fault of a verifier, a loop or a sampler, and every reference that must pass."""

from collections import Counter
from functools import partial

from benchmarks.common import table, write_report
from losscheck import reference
from losscheck.checks.kinds import check
from losscheck.faults import CATALOGUE
from losscheck.faults.catalogue import Fault
from suites.test_references import VARIANTS

CORRECT = {
    "verify": partial(check, reference.verify),
    "verify, greedy": partial(check, reference.verify, greedy=True),
    "verify_block": partial(check, reference.verify_block),
    "verify_sample_and_match": partial(check, reference.verify_sample_and_match),
    "verify_tree_with_replacement": partial(check, reference.verify_tree_with_replacement),
    "verify_tree_without_replacement": partial(
        check, reference.verify_tree_without_replacement, children="without_replacement"
    ),
    "verify_tree_deterministic": partial(check, reference.verify_tree_deterministic),
    "verify_tree_greedy": partial(check, reference.verify_tree_greedy, greedy=True),
    "sample": partial(check, reference.sample),
    "decode": partial(check, reference.decode),
    "decode_batch": partial(check, reference.decode_batch),
    "decode_plain": partial(check, reference.decode_plain),
    **{f"decode, {name}": partial(check, subject) for name, subject in VARIANTS.items()},
}


def fails_exactly_when_plain(fault: Fault) -> bool:
    report = check(fault.subject, only="distribution[plain]", **fault.options)
    return any((each.verdict, each.method) == ("fail", "exact") for each in report.findings)


def faults() -> str:
    rows, caught, methods = [], 0, Counter[str | None]()
    also_exact = []
    for name, fault in CATALOGUE.items():
        findings = check(fault.subject, only=fault.caught_by, **fault.options).findings
        finding = next((each for each in findings if each.verdict == fault.verdict), findings[0])
        caught += finding.verdict == fault.verdict
        if finding.check == "distribution":
            methods[finding.method] += 1
            if finding.method != "exact" and fails_exactly_when_plain(fault):
                also_exact.append(f"`{name}`")
        size = f"{finding.details['tv']:.2g}" if "tv" in finding.details else ""
        rows.append(
            [
                f"`{name}`",
                fault.mechanism,
                finding.verdict,
                f"`{finding.label}`",
                finding.method or "",
                size,
            ]
        )
    exact = methods["exact"] + len(also_exact)
    return "\n\n".join(
        [
            "## Faults",
            "Each fault is run on one scenario of its default check. A scenario has the same seed "
            "and share of alpha alone as in the full check, so the full check shows it too.",
            f"**{caught} of {len(CATALOGUE)} are caught.** Of the {methods.total()} faults of "
            f"distribution, {exact} ({exact / methods.total():.0%}) are settled exactly by the "
            f"default check. That counts {', '.join(also_exact)}, which the table shows sampled, "
            "and which `distribution[plain]` also fails exactly. The rest need a large vocabulary "
            "or a batch, or reuse their noise.",
            table(["Fault", "Mechanism", "Verdict", "Finding", "Method", "TV"], rows),
        ]
    )


def references() -> str:
    rows, exact, enumerable = [], 0, 0
    for name, run in CORRECT.items():
        report = run()
        distributions = [f for f in report.findings if f.check == "distribution" and f.method]
        short = [f for f in distributions if f.method == "exact" or "not_enumerable" in f.details]
        settled = sum(finding.method == "exact" for finding in short)
        enumerable, exact = enumerable + bool(short), exact + (0 < settled == len(short))
        warnings = sum(finding.verdict == "warning" for finding in report.findings)
        rows.append(
            [
                name,
                report.verdict,
                warnings,
                f"{settled} of {len(short)}",
                len(distributions) - len(short),
            ]
        )
    passed = sum(row[1] == "pass" for row in rows)
    columns = [
        "Reference",
        "Verdict",
        "Warnings",
        "Short scenarios settled exactly",
        "Others, sampled",
    ]
    return "\n\n".join(
        [
            "## Correct subjects",
            f"The full check, with default options. **{passed} of {len(rows)} pass.** Of the "
            f"{enumerable} that sample, {exact} have every short scenario settled exactly. Long "
            "outputs, batches and real vocabularies are always sampled.",
            table(columns, rows),
        ]
    )


def main() -> None:
    write_report("planted-faults", "Planted faults and correct subjects", faults(), references())


if __name__ == "__main__":
    main()
