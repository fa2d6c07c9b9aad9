"""Models with a router are judged by rates: their greedy tokens, and their logprobs."""

import pytest
import torch

from losscheck import audit, diagnose
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.logprobs import verdicts
from losscheck.judges.logprobs.alone import judge_logprobs
from losscheck.judges.logprobs.paths import compare_logprobs
from losscheck.judges.rounding import Precision
from losscheck.report import worst
from losscheck.transcript import write_transcript
from tests.judges.experts import copies, served


def values_verdict(lines, precision=None):
    found = judge_logprobs(lines, copies(), precision or Precision.of("bfloat16"))
    return next(each.verdict for each in found if each.scenario == "values")


def changed(lines, change):
    """With `change` applied to each chosen token's logprob, and no lists."""
    return [
        line.model_copy(update={"logprobs": change(line.logprobs), "top_logprobs": None})
        for line in lines
    ]


def test_an_honest_engine_passes_on_4000_tokens(tmp_path):
    write_transcript(path := tmp_path / "honest.jsonl", served())
    audit(path, model=copies(), dtype="bfloat16").assert_passed()


def test_its_values_would_fail_one_by_one(monkeypatch):
    monkeypatch.setattr(verdicts, "_with_a_router", lambda *_: "fail")
    assert values_verdict(served()[:25]) == "fail"


@pytest.mark.parametrize("fault", [{"wrong": 0.01}, {"window": 0.3}])
def test_faulty_tokens_fail(fault):
    findings = judge_greedy(served(**fault), copies(), dtype="bfloat16").findings
    assert worst(each.verdict for each in findings) == "fail"


def test_diagnose_blames_only_the_faulty_side(tmp_path):
    sides = {"baseline": served(rows=20), "candidate": served(rows=20, wrong=0.1)}
    for role, lines in sides.items():
        write_transcript(tmp_path / f"{role}.jsonl", lines)
    paths = {role: tmp_path / f"{role}.jsonl" for role in sides}
    report = diagnose(**paths, model=copies(), dtype="bfloat16", explain=0)
    assert report.verdict == "fail"
    assert {each.side_at_fault for each in report.divergences} - {None} == {"candidate"}


def test_one_token_beyond_every_jump_is_no_pass():
    (line, *rest) = served()[:5]
    logits = copies().precise(torch.tensor([line.prompt_token_ids + line.token_ids])).logits[0, -1]
    worst_token = line.model_copy(update={"token_ids": [*line.token_ids, int(logits.argmin())]})
    findings = judge_greedy([worst_token, *rest], copies(), dtype="bfloat16").findings
    assert worst(each.verdict for each in findings) == "inconclusive"


@pytest.mark.parametrize(
    "change",
    [
        lambda values: [*values[1:], values[0]],
        lambda values: [0.0 if index % 4 == 0 else each for index, each in enumerate(values)],
        lambda values: [each - 0.5 for each in values],
    ],
    ids=["shifted", "placeholders", "offset"],
)
def test_faulty_logprobs_fail(change):
    assert values_verdict(changed(served()[:50], change)) == "fail"


@pytest.mark.parametrize(("every", "verdict"), [(40, "pass"), (3, "fail")])
def test_two_paths_may_differ_now_and_then(every, verdict):
    lines = served()[:10]
    other = changed(lines, lambda values: [v - 2 * (i % every == 0) for i, v in enumerate(values)])
    assert compare_logprobs(lines, other, tolerance=0.5).verdict == "fail"
    assert compare_logprobs(lines, other, tolerance=0.5, router=True).verdict == verdict
