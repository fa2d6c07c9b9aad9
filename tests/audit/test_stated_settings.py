"""Saved lines whose settings or tokens cannot be taken as they stand."""

import json

import pytest

from losscheck import audit, diagnose
from tests.audit.test_files import REPLIES, drawn, lines
from tests.subjects.toy_language import pair


@pytest.fixture
def run(tmp_path):
    def run(rows, **options):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return audit(tmp_path / "a.jsonl", dtype="float32", **{"model": pair(), **options})

    return run


def test_lines_with_an_unknown_step_are_named_and_not_judged(run):
    assert run(lines(0.3, temperature=1)).verdict == "fail"
    report = run(lines(0.3, temperature=1, typical_p=0.5))
    assert report.verdict == "inconclusive"
    assert any("typical_p" in finding.message for finding in report.findings)


def test_the_other_lines_are_still_judged(run):
    aside = lines(0.3, temperature=1, mirostat=2)
    assert run(aside + lines(0.3, temperature=1)).verdict == "fail"
    report = run(aside[:5] + lines(1, temperature=1))
    assert report.verdict == "pass"
    assert any("5 of 85" in note and "mirostat" in note for note in report.notes)


def test_entries_for_other_tokens_fail_logprobs_alone():
    report = audit(REPLIES / "mlx_lm_wrong_entries.json")
    failed = [(each.check, each.scenario) for each in report.findings if each.verdict == "fail"]
    assert failed == [("logprobs", "spelling")]


def test_with_no_model_a_setting_left_to_its_config_may_explain_a_fail(run):
    def exchange(prompt, **settings):
        listed = {"tokens": ["token_id:5"] * 24, "token_logprobs": [-0.7] * 24}
        listed["top_logprobs"] = [{"token_id:5": -0.7, "token_id:6": -0.7}] * 24
        reply = {"choices": [{"text": "", "logprobs": listed}], "system_fingerprint": "vllm-1"}
        return {"request": {"prompt": prompt, "temperature": 1, **settings}, "response": reply}

    prompts = [prompt for prompt, _ in drawn(1)]
    assert run([exchange(p) for p in prompts], model=None).verdict == "inconclusive"
    off = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert run([exchange(p, **off) for p in prompts], model=None).verdict == "fail"


@pytest.mark.parametrize("with_model", [False, True])
def test_diagnose_leaves_out_a_pair_with_an_unknown_step(tmp_path, with_model):
    def verdict(**more):
        for name, rows in (("a", lines(0, 4)), ("b", lines(2, 4))):
            said = {"settings": {"temperature": 0, "max_new_tokens": 24, **more}}
            (tmp_path / name).write_text("".join(json.dumps(row | said) + "\n" for row in rows))
        model = pair() if with_model else None
        return diagnose(baseline=tmp_path / "a", candidate=tmp_path / "b", model=model)

    assert verdict().divergences
    report = verdict(no_repeat_ngram_size=2)
    assert (report.verdict, report.divergences) == ("inconclusive", [])
    assert any("no_repeat_ngram_size" in note for note in report.notes)
