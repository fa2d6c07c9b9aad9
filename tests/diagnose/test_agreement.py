"""`audit` and `diagnose` judge one transcript by the same rules."""

import random

import numpy as np
import pytest
import torch

from losscheck import audit, diagnose
from losscheck.judges.logprobs.alone import judge_logprobs
from losscheck.judges.logprobs.paths import compare_logprobs
from losscheck.judges.rounding import Precision
from losscheck.models.loading import ModelCopies
from losscheck.transcript import Generation
from tests.diagnose import lab
from tests.diagnose.test_reported import line
from tests.subjects import toy_language

GREEDY = {"temperature": 0}


@pytest.fixture
def both(tmp_path):
    """The two reports on `lines`. Unless it is given, they are their own baseline."""

    def both(lines, baseline=None, **options):
        ours = lab.write(tmp_path / "a.jsonl", lines)
        theirs = lab.write(tmp_path / "b.jsonl", baseline or lines)
        return audit(ours, **options), diagnose(
            baseline=theirs, candidate=ours, explain=0, **options
        )

    return both


def failed(report):
    return {finding.check for finding in report.findings if finding.verdict == "fail"}


IDS = {"prompt_token_ids": [1, 2], "token_ids": [5, 6, 7]}
GUESSED_PROMPT = {"text": "a b c", "retokenised": True, "prompt_retokenised": True}
ABOVE_ZERO = {"token_ids": [5], "logprobs": [0.5], "top_logprobs": [{"5": 0.5, "6": -2}]}


@pytest.mark.parametrize(
    ("given", "settings", "check"),
    [
        (IDS | GUESSED_PROMPT, {"max_new_tokens": 2}, "length"),
        ({"prompt": "hi", "text": "a STOP b"}, {"stop": ["STOP"]}, "stopping"),
        (IDS | ABOVE_ZERO, {}, "logprobs"),
        (IDS | {"finish_reason": "length"}, {"max_new_tokens": 9}, "length"),
    ],
    ids=["overrun after a guessed prompt", "stop string", "logprob above 0", "cut short"],
)
def test_both_fail(both, given, settings, check):
    assert [*map(failed, both([given | {"settings": GREEDY | settings}]))] == [{check}, {check}]


@pytest.mark.parametrize(
    ("gap", "options", "verdict"),
    [
        (0.9, {"dtype": "bfloat16"}, "inconclusive"),
        (1.1, {"dtype": "bfloat16"}, "fail"),
        (0.13, {"dtype": "float16"}, "inconclusive"),
        (0.15, {"dtype": "float16"}, "fail"),
        (0.03, {"dtype": "float32"}, "inconclusive"),
        (0.05, {"dtype": "float32"}, "fail"),
        (0.1, {"dtype": "bfloat16", "logit_tolerance": 0.01}, "inconclusive"),
        (0.9, {"dtype": "float32", "logit_tolerance": 1.0}, "pass"),
        (0.2, {"logit_tolerance": 0.25}, "pass"),
        (0.4, {"logit_tolerance": 0.25}, "inconclusive"),
        (0.6, {"logit_tolerance": 0.25}, "fail"),
    ],
)
def test_a_gap_in_its_own_list_gets_one_verdict(both, gap, options, verdict):
    audited, diagnosed = both(line(2, gap), baseline=line(1, gap), **options)
    token = next(finding for finding in audited.findings if finding.label == "greedy")
    assert (token.verdict, diagnosed.verdict) == (verdict, verdict)
    assert audited.verdict == ("fail" if verdict == "fail" else "inconclusive")  # of one token


def greedy_verdict(report):
    found = {each.verdict for each in report.findings if each.check == "greedy" and each.details}
    return next(verdict for verdict in ("fail", "inconclusive", "pass") if verdict in found)


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.9, "pass"), (1.5, "inconclusive"), (2.1, "fail")]
)
def test_a_tolerance_means_the_same_with_a_model(both, share, verdict):
    (given,) = lab.decode(lab.target(), lab.prompts(1), 1, lab.straying({0: 0.5}))
    logits = lab.target()(input_ids=torch.tensor([given["prompt_token_ids"]])).logits[0, -1]
    gap = float(logits.max() - logits[given["token_ids"][0]])
    reports = both([given], model=ModelCopies.of(lab.target()), logit_tolerance=gap / share)
    assert [*map(greedy_verdict, reports)] == [verdict, verdict]


def generated_line(rng):
    """A greedy line of the toy language, of which each part is now and then wrong or missing."""
    model, tokenizer = toy_language.pair().precise, toy_language.tokenizer()
    prompt, count = rng.choices(range(3, 29), k=3), rng.randint(1, 6)
    strays = {rng.randrange(count): rng.choice([0.02, 0.3, 1.5])} if rng.random() < 0.15 else {}
    tokens = lab.decode(model, [prompt], count, lab.straying(strays))[0]["token_ids"]
    text = tokenizer.decode(tokens)
    rows = model(input_ids=torch.tensor([prompt + tokens])).logits[0, 2:-1].log_softmax(-1)
    rows = rows.numpy().astype(float) + rng.choice([0] * 12 + [-3, 3])
    lists = [{int(t): row[t] for t in np.argsort(-row)[:4]} for row in rows]
    options = [
        (0.8, {"prompt_token_ids": prompt, "token_ids": tokens}),
        (0.1, {"retokenised": True, "prompt_retokenised": rng.random() < 0.5}),
        (0.6, {"logprobs": list(rows[range(count), tokens]), "top_logprobs": lists}),
        (0.3, {"finish_reason": rng.choice(["length", "stop", "cancelled"])}),
    ]
    settings = [
        (0.6, {"max_new_tokens": max(1, count + rng.choice([0] * 6 + [-1, 2]))}),
        (0.1, {"stop": [rng.choice([text[:1], text[-1:], "zzz"])]}),
        (0.1, {"eos_token_ids": [rng.choice(tokens)]}),
    ]

    def some(parts):
        return {k: v for chance, part in parts if rng.random() < chance for k, v in part.items()}

    given = {"prompt": tokenizer.decode(prompt), "text": text} | some(options)
    if "token_ids" not in given:
        given = {name: value for name, value in given.items() if "logprobs" not in name}
    return given | {"settings": GREEDY | some(settings)}


def test_neither_fails_what_the_other_does_not(both):
    rng, seen = random.Random(0), set()
    for _ in range(100):
        lines = [generated_line(rng) for _ in range(rng.randint(1, 2))]
        options = {
            "model": rng.choice([None, toy_language.pair()]),
            "dtype": rng.choice([None, "float32", "float16"]),
            "logit_tolerance": rng.choice([None, None, 0.01, 0.25]),
        }
        audited, diagnosed = both(lines, **options)
        assert failed(audited) == failed(diagnosed), (lines, options)
        seen |= failed(audited) or {diagnosed.verdict}
    assert seen >= {"pass", "inconclusive", "greedy", "length", "stopping", "logprobs"}


@pytest.mark.parametrize(
    ("error", "dtype", "verdict"),
    [
        (0.4, None, "pass"),
        (0.4, "float16", "pass"),
        (0.8, None, "inconclusive"),
        (1.2, None, "fail"),
    ],
)
def test_a_tolerance_means_the_same_for_logprobs(error, dtype, verdict):
    (given,) = lab.decode(lab.target(), lab.prompts(1), 20)
    ids = torch.tensor([given["prompt_token_ids"] + given["token_ids"]])
    rows = lab.target()(input_ids=ids).logits[0, 4:-1].log_softmax(-1)
    right, wrong = (
        Generation(**given, logprobs=(rows.amax(-1) - shift).tolist()) for shift in (0, error)
    )
    precision = Precision.of(dtype, 0.5)
    values = judge_logprobs([wrong], ModelCopies.of(lab.target()), precision)[-1]
    paths = compare_logprobs([right], [wrong], tolerance=precision.unmeasured)
    assert [values.verdict, paths.verdict] == [verdict, verdict]
