"""One adapter serves `check` and `audit`: the same arguments go in, the same results come out."""

from pathlib import Path

import pytest
import torch

import losscheck
from losscheck import reference
from losscheck.settings import Settings
from losscheck.subjects.function import load_function
from losscheck.subjects.source import Request
from losscheck.subjects.sources import open_source
from losscheck.transcript import Generation, write_transcript
from tests.diagnose import lab
from tests.subjects.toy_language import ModelCopies, pair

EXAMPLES = Path(__file__).parents[2] / "examples" / "views"
GREEDY = Settings(temperature=0)


@pytest.mark.parametrize(
    "view", ["numpy_probabilities", "static_cache", "tree_mask", "tuple_cache"]
)
def test_every_view_runs_on_a_real_model(view):
    """Its head is so sharp that sampling follows the greedy output."""
    target, draft = lab.build(), lab.build(noise=0.3)
    target.lm_head.weight.data *= 1e4
    decode = load_function(f"{EXAMPLES / view}.py:decode")
    source = open_source(decode, ModelCopies.of(target), draft=ModelCopies.of(draft))
    (made,) = source.generate([Request([5, 9, 5, 2], Settings(), 12, seed=1)])
    assert made.token_ids == reference.decode_plain(target, [5, 9, 5, 2], 12, temperature=0)


@pytest.mark.parametrize(
    "wrap", [list, iter, lambda ids: torch.tensor([ids]), lambda ids: Generation(token_ids=ids)]
)
def test_check_and_audit_take_the_same_results(wrap):
    def decode(target, prompt, max_new_tokens, temperature):
        return wrap(reference.decode_plain(target, prompt, max_new_tokens, temperature=temperature))

    assert losscheck.check_decoder(decode, only="all[greedy ties]").verdict == "pass"
    (made,) = open_source(decode, pair()).generate([Request([3, 4], GREEDY, 5)])
    assert made.token_ids == reference.decode_plain(pair().precise, [3, 4], 5, temperature=0)


def test_each_request_keeps_its_own_settings_and_budget():
    calls = []

    def decode(prompts, max_new_tokens, temperature, seed):
        calls.append((len(prompts), max_new_tokens, temperature, seed))
        return [[7] * max_new_tokens for _ in prompts]

    shapes = [(GREEDY, 2), (GREEDY, 2), (GREEDY, 2), (Settings(), 2), (Settings(), 3)]
    requests = [Request([3], *shape, seed=seed) for seed, shape in enumerate(shapes)]
    source = open_source(decode, pair())
    made = list(source.generate(requests, concurrency=2))
    assert calls == [(2, 2, 0, 0), (1, 2, 0, 2), (1, 2, 1, 3), (1, 3, 1, 4)]
    assert [len(each.token_ids) for each in made] == [2, 2, 2, 2, 3]
    assert source.capabilities.settings == {"temperature"}


def test_a_file_answers_the_requests_that_it_holds(tmp_path):
    line = Generation(prompt_token_ids=[3], token_ids=[4], settings={"temperature": 0})
    write_transcript(tmp_path / "a.jsonl", [line])
    requests = [Request([3], GREEDY, 1), Request([3], Settings(), 1), Request([4], GREEDY, 1)]
    held, *others = open_source(tmp_path / "a.jsonl").generate(requests)
    assert held.model_dump() == line.model_dump()
    assert all("holds no answer" in each.failure for each in others)


def test_a_source_in_the_released_form_gets_defaults():
    class Mine:
        name = "mine"

        def generate(self, requests):
            return open_source("plain", pair()).generate(requests)

        def speculation_ran(self):
            return None

    report = losscheck.audit(Mine(), model=pair(), dtype="float32", settings={"temperature": 0})
    assert (report.subject, report.verdict) == ("mine", "pass")
