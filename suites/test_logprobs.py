"""Correct logprobs pass, and each planted fault in them is caught and named."""

from functools import partial

import pytest
import torch

from losscheck.checks.likelihood import check_loglikelihood
from losscheck.faults import likelihood
from losscheck.faults import logprobs as faults
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.models.loading import load_tokenizer
from losscheck.models.toy import toy_model

VOCABULARY = 12
EXPECTED = {  # the finding that must fail, and words from its cause
    faults.ranks_differ_between_paths: ("ranks", ">="),
    faults.placeholder_zeros: ("logprobs[placeholder]", "0.0"),
    faults.shifted: ("logprobs[values]", "shifted"),
    faults.swapped_rows: ("logprobs[values]", "another row"),
    faults.best_token_unlisted: ("logprobs[values]", "leave out"),
    faults.tempered_on_some_rows: ("logprobs[values]", "after the settings"),
    faults.tempered_on_all_rows: ("logprobs[values]", "after the settings"),
    faults.wrong_prompt_logprobs: ("logprobs[prompt]", ""),
    faults.ids_overrun_the_stop: ("logprobs[overrun]", "stop string"),
    faults.partial_characters_lose_bytes: ("logprobs[bytes]", "part of a character"),
}


@pytest.fixture(scope="module")
def target():
    return toy_model(VOCABULARY, tied=True)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def engine(request):
    return toy_model(VOCABULARY, tied=True, dtype=getattr(torch, request.param))


def judged(target, engine, lines, convention="auto"):
    options = Options(dtype=engine.dtype, only=["logprobs", "ranks"])
    judge = SampledJudge(target=target, options=options, convention=convention)
    judge.add(lines)
    return {finding.label: finding for finding in judge.findings()}


def assert_all_pass(findings):
    assert findings and all(each.verdict == "pass" for each in findings.values()), findings


@pytest.mark.parametrize("name", faults.LOGPROB_FAULTS)
def test_a_planted_fault_is_caught(name, target, engine):
    fault = faults.LOGPROB_FAULTS[name]
    lines = fault(faults.Reporter(engine), faults.mixed_batch(engine))
    claim = "raw" if fault is faults.tempered_on_all_rows else "auto"
    label, cause = EXPECTED[fault]
    finding = judged(target, engine, lines, claim)[label]
    assert finding.verdict == "fail" and cause in (finding.cause or "")


@pytest.mark.parametrize("convention", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("rank", faults.CORRECT_RANKS, ids=str)
def test_every_convention_passes(convention, rank, target, engine):
    report = faults.Reporter(engine, convention, rank=faults.CORRECT_RANKS[rank])
    lines = [faults.spelled(report(line)) for line in faults.mixed_batch(engine)]
    findings = judged(target, engine, lines)
    assert_all_pass(findings)
    assert convention in findings["logprobs[values]"].details["conventions"]
    assert str(rank) in findings["ranks"].details["conventions"]


def test_processed_logprobs_may_be_one_hot_in_all_greedy_rows_or_in_none(target, engine):
    def one_hot(line):
        lists = [{token: 0.0} for token in line.token_ids]
        certain = {"logprobs": [0.0] * len(lists), "top_logprobs": lists, "ranks": None}
        return line.model_copy(update=certain) if line.settings["temperature"] == 0 else line

    lines = faults.correct(faults.Reporter(engine, "processed"), faults.mixed_batch(engine))
    every = [one_hot(line) for line in lines]
    assert_all_pass(judged(target, engine, every))
    assert judged(target, engine, every, "raw")["logprobs[values]"].verdict == "fail"
    assert judged(target, engine, every[:4] + lines[4:])["logprobs[values]"].verdict == "fail"


def test_ties_that_straddle_the_end_of_the_list_pass(target, engine):
    lines = faults.correct(faults.Reporter(engine, alternatives=1), faults.mixed_batch(engine))
    positions = [
        x for g in lines for x in zip(g.token_ids, g.logprobs, g.top_logprobs, strict=True)
    ]
    assert any(token not in best and value in best.values() for token, value, best in positions)
    assert_all_pass(judged(target, engine, lines))


def test_text_that_retokenises_to_other_ids_is_not_failed(target, engine):
    lines = faults.correct(faults.Reporter(engine), faults.mixed_batch(engine))
    merged = [
        line.model_copy(update={"token_ids": line.token_ids[1:], "retokenised": True})
        for line in lines
    ]
    assert all(each.verdict != "fail" for each in judged(target, engine, merged).values())


@pytest.mark.parametrize(
    ("f", "verdict"),
    [(likelihood.loglikelihood, "pass"), (likelihood.loglikelihood_miscounted, "fail")],
)
def test_the_boundary_of_a_log_likelihood(f, verdict):
    model, tokenizer = toy_model(97), likelihood.WordTokenizer(97)
    report = check_loglikelihood(partial(f, model, tokenizer), model=model, tokenizer=tokenizer)
    assert report.verdict == verdict


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_default_pairs_show_a_miscount_under_real_tokenizers(name):
    tokenizer = load_tokenizer(name)
    model = toy_model(len(tokenizer))

    def verdict_of(f):
        subject = partial(f, model, tokenizer)
        return check_loglikelihood(subject, model=model, tokenizer=tokenizer).verdict

    assert verdict_of(likelihood.loglikelihood) == "pass"
    assert verdict_of(likelihood.loglikelihood_miscounted) == "fail"


def test_pairs_that_cannot_show_a_miscount_are_reported():
    model, tokenizer = toy_model(97), likelihood.WordTokenizer(97)
    subject = partial(likelihood.loglikelihood_miscounted, model, tokenizer)
    report = check_loglikelihood(subject, model=model, tokenizer=tokenizer, pairs=[("a", " b")])
    assert "miscount" in report.untested[0]
