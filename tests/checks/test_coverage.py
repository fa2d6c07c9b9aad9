"""A pass states what it reached, and a run that loses any part never does better."""

import dataclasses
import random
from functools import partial

import pytest
import torch

from losscheck import check_decoder, check_ranks, check_sampler, check_verifier, reference
from losscheck.checks import decoder, sampler
from losscheck.checks.harness.conclusion import report_of
from losscheck.checks.harness.outcome import outcome_of
from losscheck.checks.shards import check_shard, merge_shards
from losscheck.errors import SubjectError
from losscheck.plugin.merged import merge_records
from losscheck.plugin.records import SavedResult
from losscheck.report import describe_reach
from losscheck.settings import Settings
from tests.checks import subjects

FEW = [f"all[{name}]" for name in ("plain", "top_k", "two tokens", "seeds", "extremes", "greedy")]


def crashing(run):
    raise SubjectError("lost")


def ignores_top_k(logits, temperature, top_k):
    return reference.sample(logits, temperature)


@pytest.mark.parametrize(
    ("subject", "whole"), [(reference.sample, "pass"), (ignores_top_k, "fail")]
)
def test_a_run_that_loses_parts_never_passes(subject, whole):
    plan = sampler.plan(subject, only=FEW)
    outcomes = {each.name: outcome_of(plan.run_of(each)) for each in plan.selected}
    assert report_of(plan.outline(), outcomes, 0).verdict == whole
    rng = random.Random(0)

    def damaged(scenario):
        kept = outcomes[scenario.name]
        count = rng.choice(["sent", "answered", "judged"])
        fewer = {count: rng.randrange(getattr(kept.coverage, count)) // 2}
        return rng.choice(
            [
                None,
                outcome_of(plan.run_of(dataclasses.replace(scenario, run=crashing))),
                outcome_of(plan.run_of(dataclasses.replace(scenario, run=lambda run: ()))),
                dataclasses.replace(kept, coverage=kept.coverage.model_copy(update=fewer)),
            ]
        )

    for _ in range(60):
        lost = {s.name: damaged(s) for s in rng.sample(plan.selected, rng.randint(1, 3))}
        left = {name: each for name, each in (outcomes | lost).items() if each}
        report = report_of(plan.outline(), left, 0)
        assert report.verdict != "pass", lost
        assert report.verdict == whole or whole == "pass" or "top_k" in lost
        assert (
            merge_records([("t", SavedResult(report.to_dict()))], set(), False, "").verdict
            != "pass"
        )


def test_the_scenarios_of_draft_lengths_are_planned_unless_the_length_is_bound():
    def names(subject):
        return {scenario.name for scenario in decoder.plan(subject).scenarios}

    bound = partial(reference.decode, num_draft_tokens=2)
    assert names(reference.decode) - names(bound) == {"one draft", "three drafts", "six drafts"}


def test_a_pass_states_the_reach_that_it_had():
    subject = partial(subjects.with_settings, max_new_tokens=5)
    report = check_decoder(subject, only=["all[greedy]", "all[long prompts]"])
    assert report.verdict == "pass"
    assert (
        "in 2 scenarios; prompts of up to 195 tokens; outputs of up to 5 tokens; "
        "rows at once: up to 1; settings: greedy."
    ) in str(report)
    assert all(each.tokens >= each.tokens_needed == 135 for each in report.coverage)
    assert "num_draft_tokens" not in report.findings[0].message  # which it does not name


@pytest.mark.parametrize(("most", "verdict"), [(20, "inconclusive"), (200, "pass")])
def test_a_greedy_pass_needs_enough_tokens(most, verdict):
    report = check_verifier(reference.verify, greedy=True, only="all[close]", max_samples=most)
    assert report.verdict == verdict


def test_outputs_that_a_baseline_ends_at_once_are_no_evidence():
    def stops(prompt, max_new_tokens):
        return [0] if len(prompt) == 7 else []

    report = check_decoder(stops, baseline=stops, greedy=True, only="all[greedy]")
    assert report.verdict == "inconclusive"
    assert "A pass needs 135 tokens" in str(report)


def test_shards_add_up_their_counts():
    options = {"only": "all[many rows]", "max_samples": 40_000}
    parts = [check_shard(reference.sample, shard=(i, 2), **options) for i in range(2)]
    report = merge_shards(parts)
    assert (report.verdict, report.coverage[0].tokens) == ("pass", 40_000)
    parts[1]["coverage"][0]["judged"] = 0
    assert merge_shards(parts).verdict == "inconclusive"


def test_a_pytest_run_states_the_reach_of_each_subject():
    def ranks(logprobs, token_ids):
        return (logprobs > logprobs.gather(-1, token_ids[:, None])).sum(-1)

    reports = check_ranks(ranks), check_sampler(reference.sample, only="all[top_k]")
    records = [(str(i), SavedResult(report.to_dict())) for i, report in enumerate(reports)]
    first, second = describe_reach(merge_records(records, set(), False, "").coverage).splitlines()
    assert first.endswith("settings: none.") and second.endswith("settings: top_k.")


def two_drafts(target_fn, draft_fn, prompt, max_new_tokens, eos_token_ids, redraws):
    """An accepted EOS among `redraws` is drawn again when the draft after it is rejected."""
    ids = list(prompt)
    while len(ids) < len(prompt) + max_new_tokens and eos_token_ids[0] not in ids[len(prompt) :]:
        for index in range(2):
            p, q = (f(ids)[-1].softmax(-1) for f in (target_fn, draft_fn))
            token = int(torch.multinomial(q, 1))
            if torch.rand(()) * q[token] < p[token]:
                ids.append(token)
                continue
            if index and [ids[-1]] == eos_token_ids == redraws:
                ids[-1] = int(torch.multinomial(target_fn(ids[:-1])[-1].softmax(-1), 1))
            else:
                ids.append(int(torch.multinomial((p - q).clamp(min=0), 1)))
            break
    return Settings(eos_token_ids=eos_token_ids).cut(ids[len(prompt) :], max_new_tokens)


@pytest.mark.parametrize("eos", range(3))
def test_a_redrawn_eos_lies_beyond_the_resolution_at_every_id(eos):
    subject = partial(two_drafts, redraws=[eos])
    (finding,) = check_decoder(subject, only="distribution[eos]").findings
    assert (finding.verdict, finding.details["tv"] > 0.07) == ("fail", True)


@pytest.mark.parametrize(("redraws", "verdict"), [([2], "fail"), ([], "pass")])
def test_shards_keep_the_eos_ids_apart(redraws, verdict):
    subject = partial(two_drafts, redraws=redraws)
    options = {"only": "distribution[eos]", "max_samples": 800, "resolution": 0.2}
    parts = [check_shard(subject, shard=(i, 2), **options) for i in range(2)]
    assert merge_shards(parts).verdict == verdict


def test_a_wrong_token_in_the_extremes_scenario_fails_unforced():
    def drafts_only(target_fn, draft_fn, prompt, max_new_tokens):
        return subjects.loop(draft_fn, draft_fn, prompt, max_new_tokens)

    assert check_decoder(drafts_only, only="all[extremes]").verdict == "fail"
