"""Identical samples: a fault where they are separate draws, with ids or without."""

import itertools
import math

import pytest
import torch

from losscheck.faults import transcripts as distributions
from losscheck.serving.seeds import check_seeds
from losscheck.transcript import Generation
from tests.judges.toys import PLAIN, VOCABULARY, edited, finding, judge, model, sampled


class Digits:
    """Each id is spelt by its digits, so that a text such as "112" splits in several ways."""

    def __len__(self):
        return VOCABULARY

    def decode(self, ids):
        return "".join(map(str, ids))

    def batch_decode(self, rows, skip_special_tokens):
        return [self.decode(ids) for ids in rows]


def as_text(lines, **more):
    return [
        edited([line], text=Digits().decode(line.token_ids), retokenised=True, **more)[0]
        for line in lines
    ]


def seeded(lines, seeds):
    pairs = zip(lines, seeds, strict=False)
    return [edited([line], settings={"temperature": 1, "seed": seed})[0] for line, seed in pairs]


def greedy(count):
    return sampled(PLAIN, distributions.changed(temperature=0), prompts=[[1, 2]] * count)


def test_identical_outputs_fail_only_where_they_are_separate_draws():
    lines, live = sampled(lines=1) * 4, judge([])
    live.add(lines, live=True)
    assert finding(live, "distribution[repeats]").verdict == "fail"
    assert judge(seeded(lines, itertools.count())).verdict == "fail"
    assert judge(lines).verdict == "inconclusive"
    live = judge([])
    live.add(seeded(lines, itertools.repeat(7)), live=True)
    assert live.verdict == "inconclusive"


def test_short_outputs_may_repeat_by_chance():
    judged = judge([], tokenizer=Digits())
    lines = sampled(prompts=[[1, 2]] * 1500, length=2)
    judged.add([*lines[:750], *as_text(lines[750:])], live=True)
    assert "distribution[repeats]" not in {each.label for each in judged.findings()}


def test_identical_texts_fail_without_ids_unless_the_prompt_was_another():
    def verdict(**more):
        lines = seeded(as_text(greedy(12), **more), itertools.count())
        return judge(lines, tokenizer=Digits()).verdict

    assert verdict() == "fail"
    assert verdict(prompt_retokenised=True, prompt_token_count=9) == "inconclusive"


@pytest.mark.parametrize("ids", [[1, 1, 2], [11, 2], [1, 12], [112]])
def test_the_bound_on_a_text_covers_every_way_to_split_it(ids):
    def chance(split):
        logits = model()(torch.tensor([[5, *split]])).logits[0, :-1]
        return float(logits.softmax(-1)[range(len(split)), split].prod())

    line = Generation(prompt_token_ids=[5], token_ids=ids, settings={"temperature": 1})
    bound = math.exp(judge([], tokenizer=Digits()).log_chance(as_text([line])[0]))
    assert sum(map(chance, [[1, 1, 2], [11, 2], [1, 12], [112]])) <= bound < 0.5
    assert math.exp(judge([]).log_chance(line)) == pytest.approx(chance(ids), rel=0.05)


def test_the_model_prices_the_repeats_of_a_server_without_logprobs():
    [line] = as_text(greedy(1))

    def verdicts(*log_chance):
        findings, _ = check_seeds(lambda *_: line, itertools.count(), 1e-6, *log_chance)
        return {each.verdict for each in findings}

    assert verdicts() == {"warning"}
    assert verdicts(judge([], tokenizer=Digits()).log_chance) == {"fail"}
