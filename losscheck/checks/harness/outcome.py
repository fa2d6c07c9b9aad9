"""Running one scenario, and what it came to."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import Run
from losscheck.errors import SubjectError
from losscheck.generators import seed_generators
from losscheck.report import Coverage, Finding, environment
from losscheck.subjects.tracebacks import describe_exception


@dataclass(frozen=True)
class Outcome:
    """All that a report needs of one scenario. A worker process sends it back."""

    coverage: Coverage | None  # None if it has nothing to judge in this subject
    findings: list[Finding] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changed_input: str | None = None
    drafted: bool | None = None
    environment: dict[str, str] = field(default_factory=dict)


def outcome_of(run: Run) -> Outcome:
    seed_generators(run.seed())
    found: list[Finding] = []
    declined = None
    try:
        for finding in run.scenario.run(run):  # one by one, so that a crash loses none
            found.append(finding)
    except Declined as refusal:
        declined = str(refusal)
        run.untested.append(declined)
    except SubjectError as error:
        found.append(run.error(error))
    wanted = [each for each in found if each.verdict == "error" or run.wants(each.check)]
    coverage: Coverage | None
    if declined and not wanted:
        coverage = Coverage(
            scenario=run.scenario.name, check=run.check, planned=1, declined=declined
        )
    else:
        beside_the_point = not wanted and (found or run.untested)
        coverage = None if beside_the_point else _coverage(run, wanted)
    calls = run.calls
    return Outcome(
        coverage,
        wanted,
        list(dict.fromkeys(run.untested)),
        list(calls.notes),
        calls.changed_input,
        calls.drafted,
        environment(),
    )


def unless_it_raises(run: Run, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """For an input that a subject need not take. Any exception at its first call declines it."""
    try:
        yield from findings()
    except SubjectError as error:
        if run.calls.answered or error.__cause__ is None:
            raise
        raise Declined(f"the subject raised {describe_exception(error.__cause__)}") from error


def broken_off(scenario: str, check: str, message: str, answered: int) -> Outcome:
    """Of a scenario that ended without a word from its process."""
    sent = answered + 1
    counts = Coverage(scenario=scenario, check=check, planned=sent, sent=sent, answered=answered)
    finding = Finding(check=check, scenario=scenario, verdict="error", message=message)
    return Outcome(counts, [finding])


def _coverage(run: Run, findings: list[Finding]) -> Coverage:
    """A scenario stops once it is settled, so it plans no more calls than it makes.

    Calls that were declined, or forced to crash, are no part of its plan.
    """
    calls = run.calls
    crashed = any(each.verdict == "error" for each in findings)
    sent = calls.answered + crashed
    most = run.options.max_samples
    capped = most and most < calls.tokens_needed and calls.tokens < calls.tokens_needed
    return Coverage(
        scenario=run.scenario.name,
        check=run.check,
        problem=f"max_samples={most} allows too few." if capped else None,
        planned=max(sent, 1),
        sent=sent,
        answered=calls.answered,
        judged=calls.answered if findings and not crashed else 0,
        tokens=calls.tokens,
        tokens_needed=calls.tokens_needed,
        longest_prompt=calls.longest_prompt,
        longest_output=calls.longest_output,
        rows_at_once=max(calls.most_rows.values(), default=0),
        settings=list(calls.settings),
    )
