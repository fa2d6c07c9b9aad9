"""Logprobs: awkward but correct reports, broken ones, and the live trials."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from losscheck.auditing.logprob_paths import compare_paths
from losscheck.checks.likelihood import check_loglikelihood
from losscheck.errors import UsageError
from losscheck.faults import logprobs as faults
from losscheck.faults.transcripts import record
from losscheck.judges.logprobs.paths import compare_logprobs, same_tokens
from losscheck.settings import Settings
from losscheck.subjects.source import Request
from losscheck.transcript import Generation
from tests.judges.toys import edited, finding, judge, model, prompts, sampled

A, B, C = map(math.log, (0.5, 0.3, 0.1))


def verdicts(**fields):
    judged = judge([Generation(token_ids=[4], settings={"temperature": 0}, **fields)], target=None)
    return {each.label: each.verdict for each in judged.findings()}


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"logprobs": [A, B]}, "logprobs[count]"),
        ({"logprobs": [0.3]}, "logprobs[range]"),
        ({"logprobs": [math.nan]}, "logprobs[range]"),
        ({"logprobs": [A], "top_logprobs": [{4: A, 2: A, 1: B}]}, "logprobs[mass]"),
        ({"logprobs": [B], "top_logprobs": [{4: A, 2: B}]}, "logprobs[entry]"),
        ({"logprobs": [B], "top_logprobs": [{3: A, 2: C}]}, "logprobs[entry]"),
        ({"logprobs": [0.0], "top_logprobs": [{4: A, 2: B}]}, "logprobs[placeholder]"),
        ({"logprobs": [A], "text": "é", "token_bytes": [[]]}, "logprobs[bytes]"),
        ({"logprobs": [A], "top_logprobs": [{4: A, 2: B}], "ranks": [2]}, "ranks"),
    ],
)
def test_broken_structure_fails(fields, label):
    assert verdicts(**fields)[label] == "fail"


def test_unsorted_alternatives_are_a_warning_unless_sorted_by_id():
    assert verdicts(top_logprobs=[{9: C, 2: B, 4: A}])["logprobs[order]"] == "warning"
    assert verdicts(top_logprobs=[{1: C, 2: B, 4: A}]) == {"logprobs[structure]": "pass"}


@pytest.mark.parametrize("convention", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_convention_is_worked_out(convention, dtype):
    settings = Settings(temperature=0.7, top_p=0.7, repetition_penalty=1.2)
    lines = sampled(settings, lines=10, engine=model(dtype))
    lines = [faults.Reporter(model(dtype), convention)(line) for line in lines]
    passed = finding(judge(lines, dtype=dtype), "logprobs[values]")
    fitting = passed.details["conventions"]
    assert passed.verdict == "pass" and convention in fitting
    # top_p raises a logprob by 0.36 at most, which the toy's bfloat16 rounding can do too.
    assert len(fitting) == 1 or dtype == torch.bfloat16


def test_half_precision_logprobs_fail_only_if_float32_is_claimed():
    lines = faults.correct(faults.Reporter(model(torch.bfloat16)), sampled(lines=10))
    assert finding(judge(lines), "logprobs[values]").verdict == "fail"
    assert finding(judge(lines, dtype=None), "logprobs[values]").verdict == "pass"


def test_errors_that_are_each_small_but_always_there_fail():
    lines = faults.correct(faults.Reporter(model()), sampled(lines=20))
    lines = [
        edited([line], logprobs=[value - 0.9 for value in line.logprobs], top_logprobs=None)[0]
        for line in lines
    ]
    judged = judge(lines, target=model(offset=-100.0), dtype="bfloat16")
    assert finding(judged, "logprobs[values]").verdict == "fail"


def test_a_bos_that_the_subject_added_is_reported_as_such(monkeypatch):
    monkeypatch.setattr(model().config, "bos_token_id", 9)
    lines = sampled(prompts=[[9, *prompt] for prompt in prompts(40)])
    lines = [
        edited([line], prompt_token_ids=line.prompt_token_ids[1:], prompt_logprobs=None)[0]
        for line in faults.correct(faults.Reporter(model()), lines)
    ]
    judged = judge(lines)
    assert "BOS" in finding(judged, "logprobs[values]").cause
    assert finding(judged, "distribution").verdict == "inconclusive"


def test_wrong_logprobs_on_guessed_ids_do_not_fail():
    lines = faults.correct(faults.Reporter(model(noise=0.5)), sampled(lines=3))
    assert finding(judge(lines), "logprobs[values]").verdict == "fail"
    guessed = edited(lines, retokenised=True)
    assert finding(judge(guessed), "logprobs[text]").verdict == "inconclusive"


def test_placeholders_cannot_stand_in_for_the_model():
    lines = faults.placeholder_zeros(faults.Reporter(model(), alternatives=20), sampled())
    assert finding(judge(lines, target=None), "distribution").verdict == "inconclusive"


def test_two_paths_are_compared_only_on_their_shared_prefix():
    report = faults.Reporter(model())
    first, second = sampled(lines=5), sampled(lines=5, seed=1)
    one, other = faults.correct(report, first), faults.correct(report, second)
    assert compare_logprobs(one, other, tolerance=0.01).verdict == "pass"
    assert compare_logprobs(one, faults.shifted(report, first), tolerance=0.01).verdict == "fail"
    assert compare_logprobs(one, first, tolerance=0.01).verdict == "inconclusive"


@dataclass
class Engine:
    fault: str | None = None

    def generate(self, requests):
        mixed = len({request.settings.greedy for request in requests}) > 1
        for request in requests:
            silent = request.top_logprobs is None
            engine = model(noise=0.5) if silent and self.fault == "asking" else model()
            length = request.max_new_tokens
            [line] = record(
                engine, request.settings, prompts=[request.prompt_token_ids], length=length
            )
            report = faults.Reporter(model())
            if self.fault == "decode" and length > 1:
                line = faults.shifted(report, [line])[0]
            elif self.fault == "mixed" and mixed and request.settings.greedy:
                line = replace(report, model=model(noise=0.5))(line)
            elif not silent:
                line = report(line)
            yield line


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (None, []),
        ("asking", ["asking changes nothing"]),
        ("decode", ["decode against prefill"]),
        ("mixed", ["greedy rows in a mixed batch"]),
    ],
)
def test_each_trial_request_catches_its_own_fault(fault, failed):
    requests = [Request(prompt, Settings(), 8) for prompt in prompts(3)]
    findings = compare_paths(Engine(fault), requests, tolerance=0.01)
    assert len(findings) == 3
    assert [each.scenario for each in findings if each.verdict != "pass"] == failed


def test_a_failed_request_does_not_count_as_the_same_output():
    answered, lost = Generation(token_ids=[4], logprobs=[A]), Generation(failure="500")
    assert same_tokens([answered], [lost], 0.02).verdict == "inconclusive"
    assert same_tokens([answered] * 2, [lost, answered], 0.02).message.startswith("1 greedy")


def test_a_log_likelihood_is_not_passed_on_no_pairs():
    with pytest.raises(UsageError, match="pairs is empty"):
        check_loglikelihood(lambda context, continuation: 0, model=None, tokenizer=None, pairs=[])
