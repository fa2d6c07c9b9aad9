"""The search for a trigger, on trials whose outcome is a rule. The suite runs it on real faults."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from losscheck.report import Finding, Witness
from losscheck.serving import sizes
from losscheck.serving.shrinking import explained, find_trigger
from losscheck.serving.trials import ServerTrials
from losscheck.serving.variations import requests_in
from losscheck.serving.workload import Budget
from losscheck.settings import Settings
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave

CONTEXT = 8192


class RuledTrials(ServerTrials):
    """`rule(request, width)` says whether a request goes wrong with so many at once."""

    def __init__(self, rule, preempts=False):
        subject = SimpleNamespace(context=CONTEXT, settings={"top_k"})
        super().__init__(subject, ("greedy",), Budget(10**6, 10**7), 1e-8)
        self.rule, self.preempts = rule, preempts

    def _verdict(self, traffic, tries, alpha):
        for _ in range(tries):
            wrong = any(self.rule(r, sizes.widest([w])) for w in traffic for r in w.requests)
            self.preempted = self.preempts and wrong
            if wrong:
                self.failed_unpreempted |= not self.preempted
                self.clearest = traffic
                return "fail"
        return "pass"


def request(prompt=12, tokens=32, **fields):
    return replace(Request([97] * prompt, Settings(temperature=0), tokens), **fields)


def prompt(request):
    return len(request.prompt_token_ids)


def total(request):
    return prompt(request) + request.max_new_tokens


def search(rule, requests, witness=None, **options):
    found = Witness(prompt=witness.prompt_token_ids) if witness else None
    finding = Finding(check="greedy", verdict="fail", message="", witness=found, cause="a guess")
    return find_trigger(RuledTrials(rule, **options), [Wave(requests, 48)], finding), finding


LONG, HEAVY = [request(8000)] * 8, [request(1000, 500)] * 40
NARROW = request(settings=Settings(top_k=3, top_p=0.5), seed=1, stream=True)


@pytest.mark.parametrize(
    ("rule", "requests", "expected"),
    [
        (lambda r, width: True, [NARROW] * 64, []),
        (lambda r, width: width > 8, HEAVY, ["with 9 or more requests at once"]),
        (lambda r, width: width > 20, [NARROW] * 64, ["with 21 or more requests at once"]),
        (lambda r, _: prompt(r) > 2048, LONG, ["past 2,048 prompt tokens"]),
        (lambda r, _: prompt(r) > 700, LONG, ["past 700 prompt tokens"]),
        (lambda r, _: r.max_new_tokens > 260, HEAVY, ["past about 256 new tokens"]),
        (
            lambda r, _: total(r) > 1030,
            [request(8, 2000)] * 4,
            ["past about 1,024 tokens of prompt and output together"],
        ),
        (lambda r, _: total(r) > CONTEXT - 4, [request(8184, 8)] * 8, ["near the context limit"]),
        (lambda r, width: width * total(r) > 20_000, HEAVY, ["with many tokens in flight at once"]),
        (
            lambda r, width: width > 4 and prompt(r) > 512,
            HEAVY,
            ["with 5 or more requests at once", "past 512 prompt tokens"],
        ),
        (lambda r, _: r.cache, [request(400, cache=True)] * 8, ["with the prefix cache"]),
        (lambda r, _: r.seed and r.settings.top_k, [NARROW] * 8, ["with a seed", "with top_k"]),
    ],
)
def test_each_trigger_is_named_and_no_other(rule, requests, expected):
    trigger, _ = search(rule, requests)
    assert (trigger.conditions, trigger.problem) == (expected, None)
    assert len(list(requests_in(trigger.traffic))) <= len(requests)


def test_preemption_is_named_where_the_server_counts_it():
    trigger, _ = search(lambda r, width: width * total(r) > 20_000, HEAVY, preempts=True)
    assert trigger.conditions == ["when the server preempts requests"]


def test_a_condition_of_the_witness_is_not_named_if_another_request_fails_without_it():
    filtered = [request(12, settings=Settings(top_k=3)), request(13, settings=Settings(top_p=0.5))]
    trigger, _ = search(
        lambda r, _: r.settings.top_k or r.settings.top_p < 1, filtered, filtered[0]
    )
    assert trigger.conditions == []


def test_a_length_is_not_named_if_a_shorter_prompt_fails_too():
    requests = [request(8143), request(31), request(33)]
    trigger, _ = search(lambda r, _: prompt(r) % 16 == 15, requests, requests[0])
    assert trigger.conditions == []


def test_a_fault_that_comes_at_random_seldom_gets_a_trigger():
    """Each condition is named by chance at most once in 64, and a search tries about six."""
    named = 0
    for seed in range(200):
        rng = random.Random(seed)
        named += bool(
            search(lambda r, _, rng=rng: rng.random() < 0.03, [NARROW] * 64)[0].conditions
        )
    assert named <= 200 * 6 / 64


def test_a_judges_guess_stays_only_beside_settings():
    by_setting = search(lambda r, _: r.settings.top_k, [NARROW] * 8)
    by_load = search(lambda r, width: width > 1, [request()] * 8)
    causes = [explained(finding, trigger).cause for trigger, finding in (by_setting, by_load)]
    assert causes == ["a guess; only with top_k", "only with 2 or more requests at once"]


def test_a_fault_that_does_not_come_back_keeps_all_its_traffic():
    trigger, _ = search(lambda r, _: False, [NARROW] * 8)
    assert "did not come back" in trigger.problem
    assert trigger.traffic == [Wave([NARROW] * 8, 48)]
