"""What a report says first, and that a pass fits on a screen."""

import math

import pytest

from losscheck.render import to_terminal
from losscheck.report import Coverage, Finding
from losscheck.report.problems import problems_of
from tests.render.samples import divergence, failure, report, success

LONG = "and then comes a sentence that runs on for a long while " * 6


def failing(check, scenario, cause, **details):
    fields = {"check": check, "cause": cause, "details": details}
    return failure(scenario).model_copy(update=fields)


def groups(*findings):
    found = problems_of(report(*findings))
    return [[each.scenario for each in (one.first, *one.others)] for one in found]


def test_a_fail_opens_with_what_is_wrong_its_trigger_and_the_next_step():
    triggered = failing("greedy", "rows", "a stale cache; only with 9 rows.", triggers=["9 rows"])
    failed = report(success(), failing("support", "plain", "a stale cache."), triggered)
    assert str(failed).splitlines()[:7] == [
        "FAIL  my.py:decode  (decoder: 2 fail, 1 pass)",
        "  Wrong: Greedy tokens are not the target's best. Tokens appear that the target or the "
        "settings rule out.",
        "  Likely cause: a stale cache.",
        "  Trigger: only with 9 rows, in greedy[rows]. It also shows in support[plain].",
        "  Next: Correct that step in your code, then run the replay line to confirm it.",
        f"  Replay: {triggered.replay}",
        f"  Evidence: {triggered.message}",
    ]
    assert to_terminal(failed).splitlines()[:-1] == str(failed).splitlines()[:-1]


def test_findings_with_one_cause_become_one_and_others_stay_apart():
    assert groups(
        failing("greedy", "a", "only the bonus token is wrong."),
        failing("support", "b", "only the bonus token is wrong: it comes from the row before."),
        failing("greedy", "c", "round 2: the cache held 2 drafts."),
        failing("greedy", "d", "round 7: the cache held 1 drafts."),
        failing("support", "e", None),
        failing("length", "f", None),
        failing("ranks", "g", "only with top_k", triggers=["with top_k"]),
    ) == [["g"], ["b", "a", "e"], ["c", "d"], ["f"]]


def test_a_cause_is_not_claimed_for_a_finding_that_lacks_it():
    text = str(report(failure("a"), failing("distribution", "b", None)))
    assert "It shows in distribution[a].\n" in text
    assert "Also failing, with no cause fitted: distribution[b]." in text


def test_one_crash_is_told_once_with_its_traceback():
    def crash(scenario, where):
        message = f"f({scenario!r}) raised KeyError (my.py:9 in {where})\nTraceback {where}"
        return Finding(check="greedy", scenario=scenario, verdict="error", message=message)

    text = str(report(crash("a", "draw"), crash("b", "draw"), crash("c", "crop")))
    assert (text.count("Traceback draw"), text.count("Traceback crop")) == (1, 1)


def test_a_shortfall_that_sets_the_verdict_is_named():
    lost = [Coverage(scenario="long", check="length", planned=9, sent=9)]
    lines = str(report(success(), coverage=lost)).splitlines()
    assert lines[1] == "  Wrong: 9 of 9 requests got no answer."


@pytest.mark.parametrize(
    ("places", "pattern"),
    [
        ([(12, 5), (13, 9), (12, 20), (13, 7), (12, 3)], "all five at token 12 or 13"),
        ([(12, 20), (30, 2), (25, 7)], "all three at position 32, counting the prompt"),
        ([(12, None), (30, 2), (25, 7)], "at tokens 12 to 30"),
        ([(3, 5), (40, 5)], "at tokens 3 to 40"),
    ],
)
def test_a_pattern_across_prompts_is_named_where_there_is_one(places, pattern):
    harmless = [divergence(prompt_index=number) for number in range(10, 30)]
    faults = [
        divergence(cause="fault", prompt_index=number).model_copy(
            update={"index": index, "prompt_tokens": length}
        )
        for number, (index, length) in enumerate(places)
    ]
    found = failing("greedy", "divergences", None)
    lines = str(report(found, divergences=harmless + faults, kind="diagnose")).splitlines()
    assert lines[2].startswith(f"  Pattern: {len(places)} prompts diverge by a fault, {pattern};")
    assert "  Next: Run both in float32." in lines
    assert any("and[ short] waves" in line for line in lines)


@pytest.mark.parametrize("many", [1, 3, 40])
def test_a_pass_fits_on_a_screen_and_says_what_it_did_not_cover(many):
    names = [f"topic{number}" for number in range(many)]
    warning = {"check": "support", "verdict": "warning"}
    reached = {"check": "greedy", "sent": 9, "answered": 9, "judged": 9, "settings": names}
    passed = report(
        *(success(name) for name in names),
        *(Finding(message=f"{name} {LONG}", **warning) for name in names),
        coverage=[Coverage(scenario=name, **reached) for name in names],
        divergences=[divergence(LONG, prompt_index=number) for number in range(many)],
        untested=[f"{name}: {LONG}" for name in names],
        notes=[f"{name} {LONG}" for name in names],
        engine="vllm",
        acceptance_rate=0.5,
    )
    text = to_terminal(passed)
    assert sum(math.ceil(len(line) / 100) or 1 for line in text.splitlines()) <= 24
    for lead in ("PASS", "Covered: Judged", "Bound: ", "Warning: ", "Not tested: ", "--verbose"):
        assert lead in text
    assert "topic0" in text.partition("Not tested: ")[2]


def test_a_sentence_is_not_repeated_for_each_scenario():
    items = [f"Leniency: it met {size} near-ties. (batch of {size})" for size in range(6)]
    text = str(report(success(), untested=items))
    assert text.count("Leniency") == 1 and "(and 5 like it)" in text
