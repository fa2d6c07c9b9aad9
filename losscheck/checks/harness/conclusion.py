"""One report from the outcomes of the scenarios, in whichever order and process they ran."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from losscheck.checks.harness.outcome import Outcome
from losscheck.checks.harness.replay import Replay
from losscheck.engines import ENGINES
from losscheck.report import Coverage, Finding, Report, with_shortfalls

CENTRAL = ("distribution", "greedy")  # the checks that judge a subject's choice of tokens
ALL_DECLINED = "The subject declined every scenario that judges its choice of tokens."

# Here no draft need be rejected, so these alone would pass a subject that declines to reject one.
_WITHOUT_REJECTIONS = ("identical draft", "p equals q", "search")


@dataclass(frozen=True)
class Outline:
    """A plan without its functions, which a process that never loads the subject can hold."""

    blank: Report  # with no findings yet
    scenarios: Mapping[str, str]  # those selected, each with the check that its errors go under
    left_out: int
    central: Sequence[str]  # of each selected scenario that judges the choice of tokens, its check
    review: Callable[[Sequence[Finding]], list[Finding]]
    replay: Replay
    fail_fast: bool = False

    def ends_at(self, outcomes: Mapping[str, Outcome]) -> bool:
        """Whether the run stops early. Only a fail does that, since nothing outranks one."""
        found = (finding for each in outcomes.values() for finding in each.findings)
        return self.fail_fast and any(finding.verdict == "fail" for finding in found)


def report_of(outline: Outline, outcomes: Mapping[str, Outcome], seconds: float) -> Report:
    """A scenario with no outcome was planned, and did not run."""
    blank, stopped = outline.blank, outline.ends_at(outcomes)
    every = {
        name: outcomes.get(name) or Outcome(Coverage(scenario=name, check=check, planned=1))
        for name, check in outline.scenarios.items()
        if name in outcomes or not stopped
    }
    found = [finding for each in every.values() for finding in each.findings]
    coverage = [each.coverage for each in every.values() if each.coverage]
    findings = [*found, *outline.review(found), *settle_order(found)]
    findings += [*_if_never_drafted(every, found), *_if_changed_in_place(outline, every)]
    declined = any(each.declined for each in coverage)
    if len(outline.central) > 1 and declined and found and not judges_tokens(found):
        findings.append(
            Finding(check=outline.central[0], verdict="inconclusive", message=ALL_DECLINED)
        )
    if not blank.options["shard"]:  # the shards' counts are judged once they are added up
        findings = with_shortfalls(findings, coverage)
    untested = [f"{name}: {reason}" for name, each in every.items() for reason in each.untested]
    total = outline.left_out + len(outline.scenarios)
    if unrun := len(outline.scenarios) - len(every):
        untested.append(f"{unrun} of {total} scenarios, since the run stopped at its first fail")
    if outline.left_out:
        untested.append(f"{outline.left_out} of {total} scenarios, left out by only or skip")
    notes = dict.fromkeys(note for each in every.values() for note in each.notes)
    versions = {name: v for each in every.values() for name, v in each.environment.items()}
    return blank.model_copy(
        update={
            "findings": [outline.replay.added_to(finding) for finding in findings],
            "coverage": coverage,
            "untested": [*blank.untested, *untested],
            "notes": [*blank.notes, *notes],
            "environment": blank.environment | versions,
            "seconds": seconds,
        }
    )


def judges_tokens(findings: Iterable[Finding]) -> bool:
    """Whether any of them is on the subject's choice of tokens, where drafts can be rejected."""
    return any(
        each.check in CENTRAL
        and (each.verdict != "pass" or each.scenario not in ("", *_WITHOUT_REJECTIONS))
        for each in findings
    )


def settle_order(findings: Sequence[Finding]) -> list[Finding]:
    """Each scenario passed under some engine's order. One order must serve for all of them."""
    telling = [f for f in findings if f.verdict == "pass" and "orders" in f.details]
    if not telling:
        return []
    fits: dict[str, Any] = {finding.scenario: finding.details["orders"] for finding in telling}
    common = [order for order in ENGINES if all(order in orders for orders in fits.values())]
    if common:
        message = f"The settings are applied in the order of {' or '.join(common)}."
    else:
        message = "No one engine's order of settings fits every scenario. " + " ".join(
            f"[{scenario}] fits {', '.join(orders)}." for scenario, orders in fits.items()
        )
    verdict: Any = "pass" if common else "fail"
    return [Finding(check=telling[0].check, verdict=verdict, message=message)]


def _if_never_drafted(outcomes: Mapping[str, Outcome], found: Sequence[Finding]) -> list[Finding]:
    seen = {each.drafted for each in outcomes.values()}
    if not found or True in seen or False not in seen:
        return []
    message = (
        "Speculation never ran: the subject names a draft but never called it. Switch "
        "speculation on, or leave the draft out of the signature to check a plain decoder."
    )
    return [Finding(check=found[0].check, verdict="inconclusive", message=message)]


def _if_changed_in_place(outline: Outline, outcomes: Mapping[str, Outcome]) -> list[Finding]:
    """One warning is enough."""
    for name, each in outcomes.items():
        if message := each.changed_input:
            check = outline.scenarios[name]
            return [Finding(check=check, scenario=name, verdict="warning", message=message)]
    return []
