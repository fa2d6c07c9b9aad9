"""Decoders that take `requests`, samplers with settings by row, and returned logprobs."""

from pathlib import Path

import pytest
import torch

import losscheck
from losscheck import Generation, Request, Settings, UsageError, check_decoder, reference
from losscheck.checks.kinds import check_file, scenario_labels
from losscheck.faults import batches
from losscheck.subjects.sources import open_source
from tests.subjects.toy_language import pair

EXAMPLE = f"{Path(__file__).parents[2]}/examples/views/engine_steps.py:decode"
SEEDS, RETURNED = "all[seeds in a batch]", "all[returned]"


def test_the_example_passes_on_its_settings_and_fails_on_others():
    only = [SEEDS, "all[greedy mixed settings]"]
    report = check_file(EXAMPLE, settings="temperature,top_k,seed", only=only, workers=0)
    assert report.verdict == "pass"
    report = check_file(EXAMPLE, settings=["top_k", "min_p"], only="all[min_p]", workers=0)
    assert report.verdict == "fail"
    assert "--settings top_k,min_p" in report.findings[0].replay


def test_requests_hold_only_what_is_supported():
    seen = []

    def decode(target_fn, draft_fn, requests):
        seen.extend(requests)
        return batches.correct(target_fn, draft_fn, requests, 2)

    check_decoder(decode, settings=["top_k"], only="all[mixed settings]", max_samples=200)
    assert {name for each in seen for name in each.settings.active()} == {"top_k"}
    assert {each.seed for each in seen} == {None}
    assert len({each.max_new_tokens for each in seen}) > 3 and any(each.arrival for each in seen)


def test_a_named_setting_is_the_same_in_all_requests_of_a_call():
    calls = []

    def decode(requests, top_k):
        calls.append((top_k, [each.seed for each in requests]))
        return [[7] * each.max_new_tokens for each in requests]

    kinds = [Settings(), Settings(temperature=0), Settings(top_k=2)]
    requests = [Request([3], each, 2, seed=seed) for seed, each in enumerate(kinds)]
    made = list(open_source(decode, pair()).generate(requests, concurrency=3))
    assert calls == [(0, [0, 1]), (2, [2])]
    assert [each.settings["temperature"] for each in made] == [1, 0, 1]


def test_audit_and_diagnose_take_it():
    shared = {"model": pair(), "dtype": "float32"}
    assert losscheck.audit(batches.correct, settings={"temperature": 0}, **shared).verdict == "pass"
    report = losscheck.diagnose(baseline="plain", candidate=batches.correct, **shared)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("subject", "settings", "words"),
    [
        (batches.correct, ["topk"], "unknown setting 'topk'"),
        (batches.correct, {"top_k": 2}, "list of names"),
        (reference.decode, ["top_k"], "names `requests`"),
        (lambda target, prompts, requests: [], None, "in place of"),
    ],
)
def test_bad_input(subject, settings, words):
    with pytest.raises(UsageError, match=words):
        check_decoder(subject, settings=settings)


def test_prompts_leave_mixed_settings_untested():
    assert "all[mixed settings]" not in scenario_labels(reference.decode_batch)
    assert "mixed settings" in " ".join(
        check_decoder(reference.decode_batch, only=RETURNED).untested
    )


def test_a_draft_length_that_follows_the_batch_is_no_leak():
    class Adaptive(batches.Engine):
        def advance(self, row):
            self.drafts = max(1, 4 - len(self.running))
            super().advance(row)

    report = check_decoder(Adaptive.subject(), only=SEEDS)
    assert [each.verdict for each in report.findings] == ["warning", "pass"]


def test_a_seed_must_not_outlive_its_request():
    def decode(target, requests):
        outputs = []
        for each in requests:
            if each.seed is not None:
                torch.manual_seed(each.seed)
            outputs.append(
                reference.decode_plain(target, each.prompt_token_ids, each.max_new_tokens)
            )
        return outputs

    (finding,) = check_decoder(decode, settings=["seed"], only=SEEDS).findings
    assert finding.verdict == "fail" and "with no seed" in finding.message


def reporting(change):
    def decode(target_fn, prompt, max_new_tokens, temperature):
        ids, lists = list(prompt), []
        for _ in range(max_new_tokens):
            logits = target_fn(ids)[-1]
            ids.append(int(reference.sample(logits[None], temperature)))
            lists.append(dict(enumerate((logits / (temperature or 1)).log_softmax(-1).tolist())))
        tokens = ids[len(prompt) :]
        fields = {"logprobs": [each[token] for each, token in zip(lists, tokens, strict=True)]}
        return Generation(token_ids=tokens, **change(fields | {"top_logprobs": lists}))

    return decode


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda fields: fields, "pass"),
        (lambda fields: {"logprobs": fields["logprobs"][:-1]}, "fail"),
        (lambda fields: {"logprobs": [None, *fields["logprobs"][1:]]}, "fail"),
        (lambda fields: {"top_logprobs": fields["top_logprobs"][::-1]}, "fail"),
    ],
)
def test_tempered_logprobs_and_their_flaws(change, verdict):
    assert check_decoder(reporting(change), only=RETURNED).verdict == verdict


def test_logprobs_in_half_precision():
    assert check_decoder(batches.correct, only=RETURNED, dtype="bfloat16").verdict == "pass"


def test_a_verifier_gets_a_seed():
    def verify(draft_tokens, draft_probs, target_probs, seed):
        generator = torch.Generator().manual_seed(seed)
        return reference.verify(draft_tokens, target_probs, draft_probs, generator=generator)

    def ignores_it(draft_tokens, draft_probs, target_probs, seed):
        return reference.verify(draft_tokens, target_probs, draft_probs)

    assert losscheck.check_verifier(verify, only=["all[seeds]", "all[plain]"]).verdict == "pass"
    assert losscheck.check_verifier(ignores_it, only="all[seeds]").verdict == "fail"
