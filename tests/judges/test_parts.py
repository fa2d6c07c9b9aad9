"""Scenarios judged alone and pooled, faults on few tokens, and where the evidence lies."""

from string import ascii_letters, ascii_uppercase, digits

import pytest

from losscheck.faults import transcripts as distributions
from losscheck.grammars import Pattern
from losscheck.judges.endings import Limits
from losscheck.judges.losses import LossAwareJudge
from losscheck.settings import Settings
from losscheck.transcript import Generation
from tests.judges.toys import PLAIN, edited, finding, judge, sampled

LENGTH = 40


def test_a_slight_fault_in_every_part_shows_in_the_pool():
    lines, whole = sampled(PLAIN, distributions.changed(temperature=1.07), lines=600), judge([])
    parts = [whole.part() for _ in range(12)]
    for number, part in enumerate(parts):
        part.add(lines[number::12])
    assert "fail" not in {part.verdict for part in parts}
    assert (whole.verdict, whole.tokens) == ("fail", 12_000)
    alone = finding(judge(lines), "distribution").details["log_e_value"]
    assert finding(whole, "distribution").details["log_e_value"] == pytest.approx(alone, rel=0.01)


def skipped(judged):
    return {why: count for why, count in judged.partial()["totals"]["skipped"].items() if count}


def test_a_seed_counts_once_over_all_the_parts():
    lines, whole = edited(sampled(lines=2), settings={"temperature": 1, "seed": 3}), judge([])
    first, second = whole.part(), whole.part()
    first.add(lines[:1])
    second.add(lines[1:])
    assert (whole.tokens, skipped(second)) == (20, {"shared seed": 1})


def test_every_line_that_is_left_out_is_counted_with_its_reason():
    lines = sampled(lines=3)
    left_out = [
        *edited(lines[:1], settings={"temperature": 0}),
        *edited(lines[:2], settings={}),
        *edited(lines[:1], token_ids=[]),
        Generation(failure="HTTP 500", settings={"temperature": 1}),
        Generation(failure="HTTP 400", refused="min_p", settings={"temperature": 1}),
    ]
    whole = LossAwareJudge(judge([]), Limits(), 1e-6)
    whole.part().add([*lines, *left_out])
    assert (whole.judge.tokens, whole.losses) == (60, 1)
    reasons = {"greedy": 1, "no temperature": 2, "empty": 1, "failed": 1, "refused": 1}
    assert skipped(whole.judge) == reasons
    assert skipped(judge(lines, target=None)) == {"no top logprobs": 3}


def only_at(indices, fault):
    return lambda step: fault(step) if len(step.contexts[0][1]) in indices else step.p()


@pytest.mark.parametrize(
    ("indices", "where"),
    [({0}, "the first token"), ({LENGTH - 1}, "the last token"), ({37, 38, 39}, "the last 4")],
)
def test_a_fault_at_few_positions_is_not_averaged_away(indices, where):
    fault = only_at(indices, distributions.changed(temperature=0))
    lines = sampled(PLAIN, fault, lines=40, length=LENGTH)
    judged = judge(edited(lines, settings={"temperature": 1, "max_new_tokens": LENGTH}))
    failed = finding(judged, "distribution")
    assert failed.verdict == "fail" and where in failed.cause and "greedily" in failed.cause
    assert failed.details["strongest"]["index"] in indices


def test_the_strongest_evidence_names_a_junk_token():
    lines, settings = sampled(Settings(logit_bias={7: -60}), lines=30), {"temperature": 1}
    assert judge(lines).verdict != "fail"
    lines[17] = edited([lines[17]], token_ids=[*lines[17].token_ids[:11], 7])[0]
    part = judge(edited(sampled(lines=2, seed=1), settings=settings)).part()
    part.add(lines)
    strongest = finding(part, "distribution").details["strongest"]
    assert (part.verdict, strongest["line"], strongest["index"]) == ("fail", 17, 11)


def test_the_estimate_of_tokens_is_of_the_right_size():
    for settings in (PLAIN, Settings(temperature=0.2)):
        lines = sampled(settings, lines=200)
        message = finding(judge(lines[:8]), "distribution").message
        wanted = int(message.split("About ")[1].split()[0].replace(",", ""))
        assert judge(lines[: wanted // 20 * 2]).verdict == "pass"
        assert judge(lines[: wanted // 20 // 4]).verdict == "inconclusive"
    assert "too few to tell" in finding(judge(lines[:1]), "distribution").message


def with_a_grammar(order):
    settings = Settings(
        top_k=2,
        grammar=Pattern([ascii_letters[:22] + ascii_uppercase + digits] * 20, [0]),
        order=order,
    )
    return edited(sampled(settings, lines=120), settings=settings.stated())


@pytest.mark.parametrize(("order", "other"), [("vllm", "llama.cpp"), ("llama.cpp", "vllm")])
def test_a_grammar_is_judged_in_the_way_that_its_engine_masks(order, other):
    lines = with_a_grammar(order)
    assert judge(lines).verdict == "pass"
    assert judge(lines, dtype="bfloat16").verdict != "fail"
    assert judge(edited(lines, settings=lines[0].settings | {"order": other})).verdict == "fail"


def test_one_token_that_the_grammar_forbids_is_proof_in_any_precision():
    first, *rest = with_a_grammar("vllm")[:5]
    assert judge([*edited([first], token_ids=[5]), *rest], dtype="bfloat16").verdict == "fail"
