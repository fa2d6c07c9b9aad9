"""Subjects that run here, and bad input."""

import pytest

from losscheck.faults import greedy
from tests.diagnose import lab
from tests.diagnose.lab import assert_refused, causes, decode, prompts, run, target, verdicts

PROMPTS = ("--prompt", "the rain in the rain in", "--prompt", "a tin", "--max-new-tokens", "16")
SUBJECTS = """
import torch

def honest(target_fn, prompt, max_new_tokens):
    print("chatter")
    for _ in range(max_new_tokens):
        prompt.append(int(target_fn(prompt)[-1].argmax()))
    return torch.tensor(prompt[-max_new_tokens:])

def idle(target_fn, draft, prompt, max_new_tokens):
    return honest(target_fn, prompt, max_new_tokens)

def casts(target, prompt, max_new_tokens):
    target.to(torch.bfloat16)
    target.lm_head.weight.data = target.lm_head.weight.flip(0)
    return honest(lambda ids: target(torch.tensor([ids])).logits[0], prompt, max_new_tokens)

def overruns(target_fn, prompt, max_new_tokens):
    return honest(target_fn, prompt, max_new_tokens + 2)

def echoes(prompt, max_new_tokens):
    return prompt + [3] * max_new_tokens

def crashes(prompt):
    raise KeyError("oops")

def returns_text(prompt):
    return "hello"

def returns_padding(prompt):
    return [3, -1]
"""


@pytest.fixture
def subject(tmp_path):
    (tmp_path / "mine.py").write_text(SUBJECTS)
    return lambda name: f"{tmp_path / 'mine.py'}:{name}"


@pytest.fixture
def baseline(tmp_path, folder):
    """The flags for a saved honest baseline."""
    lines = decode(target(), prompts(4), 24)
    return "--baseline", lab.write(tmp_path / "plain.jsonl", lines), "--model", folder


@pytest.mark.parametrize("name", ["reference", "transformers-assisted", "transformers-lookup"])
def test_the_built_in_subjects_equal_plain(speaking, name):
    result = run("--model", speaking, "--candidate", name, *PROMPTS)
    assert (result.exit_code, result.report["divergences"]) == (0, [])


def test_each_dtype_and_batch_size_is_a_scenario(speaking):
    flags = ("--dtype", "fp32,bf16", "--batch-sizes", "1,2,8", "--chat")
    result = run("--model", speaking, *PROMPTS, *flags)
    assert result.exit_code == 0
    assert {label for label in verdicts(result.report) if "divergences" in label} == {
        f"greedy[divergences, {dtype}, batch_size={size}]"
        for dtype in ("float32", "bfloat16")
        for size in (1, 2)
    }


@pytest.mark.parametrize(
    "fault", ["stale_cache", "position_off_by_one", "unverified_draft", "lenient_verifier"]
)
def test_planted_faults_fail(baseline, tmp_path, fault):
    draft = lab.save(lab.build(noise=0.3), tmp_path / "draft")
    flags = (*baseline, "--draft", draft, "--dtype", "float32", "--batch-sizes", "4")
    result = run(*flags, "--candidate", f"{greedy.__file__}:{fault}")
    assert result.exit_code == 1
    assert {side for _, _, side in causes(result.report)} == {"candidate"}


def test_with_no_draft_rejections_still_happen(baseline):
    flags = (*baseline, "--dtype", "float32", "--batch-sizes", "4")
    assert run(*flags).exit_code == 0
    assert run(*flags, "--candidate", f"{greedy.__file__}:stale_cache").exit_code == 1


@pytest.mark.parametrize(("name", "code"), [("honest", 0), ("idle", 3), ("overruns", 1)])
def test_a_users_function(baseline, subject, name, code):
    assert run(*baseline, "--candidate", subject(name)).exit_code == code


def test_a_function_cannot_spoil_the_reference(baseline, subject):
    found = verdicts(run(*baseline, "--candidate", subject("casts")).report)
    assert (found["greedy[baseline]"], found["greedy[candidate]"]) == ("pass", "fail")


def test_lookup_with_nothing_to_look_up_is_inconclusive(speaking):
    flags = ("--candidate", "transformers-lookup", "--prompt", "q", "--max-new-tokens", "1")
    assert run("--model", speaking, *flags).exit_code == 3


def test_saved_sides_give_the_same_report_and_are_never_overwritten(speaking, tmp_path):
    first, second = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    common = ("--model", speaking, "--dtype", "bf16")
    saving = (*common, *PROMPTS, "--save-baseline", first, "--save-candidate", second)
    live = run(*saving).report
    assert (
        run(*common, "--baseline", first, "--candidate", second).report["findings"]
        == live["findings"]
    )
    assert_refused(run(*saving), "exists")
    assert run(*saving, "--resume").report["findings"] == live["findings"]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("crashes", "KeyError"),
        ("echoes", "its prompt too"),
        ("returns_text", "token ids"),
        ("returns_padding", "-1"),
        ("absent", "no function"),
    ],
)
def test_a_broken_function_is_an_error(baseline, subject, name, phrase):
    assert_refused(run(*baseline, "--candidate", subject(name)), phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--prompt", ""), "empty"),
        (("--prompt", "a " * 600), "context"),
        (("--prompt", "a", "--max-new-tokens", "600"), "context"),
        (("--prompt", "a", "--max-new-tokens", "0"), "--max-new-tokens"),
        (("--prompt", "a", "--device", "cuda:99"), "cuda:99"),
        (("--prompt", "a", "--dtype", "int3"), "int3"),
        (("--prompt", "a", "--batch-sizes", "1,x"), "--batch-sizes"),
        (("--prompt", "a", "--logit-tolerance", "nan"), "tolerance"),
        (("--prompt", "a", "--alpha", "2"), "alpha"),
        (("--prompts", "absent.txt"), "absent.txt"),
        (("--prompt", "a", "--candidate", "refrence"), "reference"),
        (("--prompt", "a", "--draft", "./absent"), "unknown model"),
    ],
)
def test_bad_flags(speaking, flags, phrase):
    assert_refused(run("--model", speaking, *flags), phrase)


def test_bad_models(speaking, folder, baseline):
    assert_refused(run("--model", speaking, "--draft", folder, "--prompt", "a"), "vocabulary")
    assert_refused(run("--model", folder, "--prompt", "a"), "tokenizer")
    assert_refused(run(*baseline[:2]), "--model")
    assert_refused(run(), "--prompt")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"prompt_token_ids": [1, 2]}, "different prompts"),
        ({"settings": {"temperature": 0.8}}, "audit"),
        ({"settings": {"temperature": 0, "repetition_penalty": 1.2}}, "repetition_penalty"),
        ({"token_ids": [10**6]}, "vocabulary"),
        ({"token_ids": [1] * 300}, "context"),
        ({"token_ids": "abc"}, "token_ids"),
        ({"token_ids": None, "text": "hello"}, "tokenizer"),
    ],
)
def test_bad_transcripts(judge, change, phrase):
    lines = decode(target(), prompts(2), 4)
    assert_refused(judge(lines, [lines[0], lines[1] | change]), phrase)


def test_transcripts_of_unequal_length(judge):
    lines = decode(target(), prompts(2), 4)
    assert_refused(judge(lines, lines[:1]), "2 generations", "candidate 1")
