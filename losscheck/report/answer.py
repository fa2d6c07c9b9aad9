"""What every form of a report opens with: what is wrong, what triggers it and what to do next."""

from collections import Counter
from collections.abc import Iterator, Mapping

from losscheck.report import patterns
from losscheck.report.coverage import describe_reach
from losscheck.report.data import Report
from losscheck.report.divergence import Divergence
from losscheck.report.findings import CHECK_NAMES, Finding
from losscheck.report.problems import WORST_FIRST, Problem, cause_and_trigger, every_finding
from losscheck.report.text import Line, sentence, some

NOTHING_JUDGED = "Nothing was judged, so no fault is shown and none is ruled out."

_LABELS, _TRIGGERS = 4, 3  # named in one line
_CONTEXT = 36  # characters on each side of a divergence, so that an output fits in 100 columns

_SYMPTOMS = {
    "distribution": "Sampled tokens do not follow the target's distribution.",
    "support": "Tokens appear that the target or the settings rule out.",
    "greedy": "Greedy tokens are not the target's best.",
    "length": "Outputs have the wrong length.",
    "stopping": "Outputs do not end where they should.",
    "text": "The text of a reply is not what its tokens spell.",
    "seeding": "Seeds or random streams are mishandled.",
    "batching": "Rows of a batch are decoded wrongly.",
    "logprobs": "The reported logprobs are wrong.",
    "logprobs[trainer]": "The sampler's and the trainer's logprobs disagree.",
    "ranks": "The reported ranks are wrong.",
}
_NEXT_IF_EXPLAINED = "Correct that step in your code, then run {replay} to confirm it."
_NEXT_IF_NOT = "Run {replay} under a debugger, and stop at the case in the evidence."
_NEXT_BY_KIND = {
    "server": "Run {replay} against the engine with speculation off, then with its prefix "
    "cache off. If the fail goes, the fault is in that feature.",
    "audit": "Check that --model, --dtype and the settings are what the engine ran; a quantised "
    "engine needs --logit-tolerance. If they are, audit it again with speculation off.",
    "diagnose": "Check that both sides had the same prompt, settings and stops. If they did, look "
    "at the step that made the token in the evidence.",
}
_NEXT_BY_CHECK = {
    "logprobs[trainer]": "Score one rollout on both sides, and compare the tokens, the "
    "temperature and the weights that each used.",
    "length": "Look at how the last block of tokens is counted against the budget.",
    "stopping": "Look at how stops are tested: each token of an accepted block needs the test.",
    "text": "Look at how tokens are turned into text, and at how much of it each reply gets.",
}
_NEXT_BY_VERDICT = {
    "error": "Mend this and run again: what did not run was not judged.",
    "inconclusive": "This is not a pass. Do as it says, and run again. For more evidence, {more}.",
    "warning": "Mend this. Only --strict lets a warning fail a report.",
}
_MORE_EVIDENCE = {
    "server": "raise --max-tokens",
    "audit": "raise --max-tokens or save more output",
    "diagnose": "add prompts",
}


def title(report: Report) -> str:
    return f"{report.subject}  ({report.kind}: {tally(report)})"


def tally(report: Report) -> str:
    """For example "2 fail, 40 pass"."""
    counts = Counter[str](finding.verdict for finding in every_finding(report))
    parts = [f"{counts[verdict]} {verdict}" for verdict in WORST_FIRST if counts[verdict]]
    return ", ".join(parts) or "nothing was checked"


def name_of(problem: Problem, report: Report) -> str:
    subject = problem.first.details.get("subject") if report.kind == "pytest" else None
    more = f" and {len(problem.others):,} more" * bool(problem.others)
    return f"{subject}: " * bool(subject) + problem.first.label + more


def answer_to(problem: Problem, report: Report) -> list[Line]:
    """The few lines that a reader needs in order to act."""
    first, parted = problem.first, divergences_behind(problem, report)
    cause, _ = cause_and_trigger(first)
    opening = first.message.partition("\n")[0]
    if problem.verdict == "fail":
        symptoms = (_said_of(finding, _SYMPTOMS) for finding in problem.findings)
        lines = [Line("Wrong", " ".join(dict.fromkeys(filter(None, symptoms))) or opening)]
    else:
        lines = [Line("Unsettled" if problem.verdict == "inconclusive" else "Wrong", opening)]
    if cause:
        lines.append(
            Line("Likely cause" if problem.verdict == "fail" else "Suspected", cause + ".")
        )
    if parted:
        lines.append(Line("Pattern", patterns.describe_pattern(parted)))
    elif pattern := first.details.get("pattern"):
        lines.append(Line("Pattern", str(pattern)))
    lines += _where(problem, has_pattern=lines[-1].lead == "Pattern")
    lines.append(Line("Next", (parted and parted[0].next_step) or _next_step(problem, report)))
    if first.replay:
        lines.append(Line("Replay", first.replay, verbatim=True))
    return lines


def evidence_of(problem: Problem, report: Report) -> list[Line]:
    """What `answer_to` has not quoted of the first finding: for a crash, the traceback."""
    first, lines = problem.first, []
    if problem.verdict == "fail":
        lines.append(Line("Evidence", first.message))
    elif rest := first.message.partition("\n")[2]:
        lines.append(Line("", rest, verbatim=problem.verdict == "error"))
    if parted := divergences_behind(problem, report):
        lines += example_of(parted[0])
    return lines


def example_of(divergence: Divergence) -> list[Line]:
    lines = [Line("Example", patterns.heading_of(divergence))]
    lines += patterns.outputs_of(divergence, _CONTEXT)
    return lines + [Line("Why", divergence.explanation)] * bool(divergence.explanation)


def divergences_behind(problem: Problem, report: Report) -> list[Divergence]:
    scenarios = (f.scenario for f in (problem.first, *problem.others) if f.check == "greedy")
    if report.kind == "pytest" or not any(name.startswith("divergences") for name in scenarios):
        return []
    return with_verdict(report, problem.verdict)


def with_verdict(report: Report, verdict: str) -> list[Divergence]:
    return patterns.worst_first(
        [d for d in report.divergences if patterns.verdict_of(d) == verdict]
    )


def passed(report: Report) -> list[Line]:
    """The checks that found nothing, each with its number of findings."""
    counts = Counter(finding.check for finding in report.findings if finding.verdict == "pass")
    checks = [check for check in dict.fromkeys([*CHECK_NAMES, *counts]) if counts[check]]
    listed = ", ".join(f"{check} ({counts[check]:,})" for check in checks)
    return [Line("Passed", f"{listed}.")] if checks else []


def covered(report: Report) -> list[Line]:
    return [Line("Covered", each) for each in (describe_reach(report.coverage) or "").splitlines()]


def bounds(report: Report) -> list[Line]:
    """How large a fault the passes leave possible."""
    found = sorted(
        (bound, finding.label, "ruled_out" in finding.details)
        for finding in report.findings
        if finding.check in ("distribution", "batching")
        and isinstance(bound := finding.details.get("bound"), int | float)
    )
    if not found:
        return []
    (least, best, _), (most, worst, listed_only) = found[0], found[-1]
    text = f"The weakest bound on total variation is {most:.3g}, in {worst}"
    if listed_only:  # such a bound shrinks with the tokens, so a small scenario alone would mislead
        text += f"; the tightest is {least:.3g}, in {best}" * (least < most)
        text += ". That holds for the known kinds of fault"
    return [Line("Bound", f"{text}.")]


def harmless(report: Report) -> list[Line]:
    """That outputs differ, where that is no fault."""
    if not (parted := with_verdict(report, "pass")):
        return []
    lines = [Line("Pattern", patterns.describe_pattern(parted))]
    return lines + [Line("Next", parted[0].next_step)] * bool(parted[0].next_step)


def engine(report: Report) -> list[Line]:
    name = " ".join(filter(None, [report.engine, report.engine_version]))
    rate = report.acceptance_rate
    facts = [name, "" if rate is None else f"{rate:.0%} of all draft tokens were accepted"]
    return [Line("Engine", "; ".join(filter(None, facts)) + ".")] if any(facts) else []


def _where(problem: Problem, has_pattern: bool) -> Iterator[Line]:
    """A trigger was shown for one finding, so it is not claimed for the others."""
    by_trigger: dict[str, list[Finding]] = {}
    for finding in problem.findings:
        by_trigger.setdefault(cause_and_trigger(finding)[1], []).append(finding)
    rest = by_trigger.pop("", [])
    named = any(finding.scenario for finding in rest)
    if by_trigger:
        each = (f"{trigger}, in {_labels(found)}" for trigger, found in by_trigger.items())
        also = f" It also shows in {_labels(rest)}." * bool(rest)
        yield Line("Trigger", sentence(some(each, _TRIGGERS, "; ")) + also)
    elif problem.verdict == "fail" and not has_pattern:
        yield Line("Trigger", "none was singled out." + f" It shows in {_labels(rest)}." * named)
    elif named:
        yield Line("Seen in", f"{_labels(rest)}.")
    if problem.unexplained:
        yield Line("Also failing, with no cause fitted", f"{_labels(problem.unexplained)}.")


def _said_of(finding: Finding, sentences: Mapping[str, str]) -> str | None:
    """The sentence that fits it most closely."""
    keys = (str(finding.details.get("aspect")), finding.label, finding.check)
    return next((sentences[key] for key in keys if key in sentences), None)


def _labels(findings: list[Finding]) -> str:
    return some((finding.label for finding in findings), _LABELS)


def _next_step(problem: Problem, report: Report) -> str:
    first = problem.first
    kind = str(first.details.get("kind")) if report.kind == "pytest" else report.kind
    if problem.verdict != "fail":
        step = _NEXT_BY_VERDICT[problem.verdict]
    elif kind not in _NEXT_BY_KIND and cause_and_trigger(first)[0]:
        step = _NEXT_IF_EXPLAINED
    else:
        step = _said_of(first, _NEXT_BY_CHECK) or _NEXT_BY_KIND.get(kind, _NEXT_IF_NOT)
    return step.format(
        replay="the replay line" if first.replay else "the check",
        more=_MORE_EVIDENCE.get(kind, "raise --max-samples"),
    )
