"""Watching the toy: the rounds that are counted, the causes that are named, and the replay."""

import math
import shlex
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import losscheck
from losscheck.cli.main import app

EVERY_DEPTH, GREEDY = "all[greedy at every depth]", "greedy[greedy]"


def decoder(propose, score=None, bonus=-1):
    """A greedy decoder with three drafts. `bonus` is the row of its bonus token, if it has one."""

    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        ids, end = list(prompt), len(prompt) + max_new_tokens
        while len(ids) < end:
            drafts = []
            for _ in range(3):
                drafts.append(propose(draft_fn(ids + drafts)[-1]))
            best = target_fn((score or list)(ids + drafts))[-4:].argmax(-1).tolist()
            wrong = [i for i in range(3) if drafts[i] != best[i]]
            last = [best[bonus]] if bonus else []
            ids += best[: wrong[0] + 1] if wrong else drafts + last
        return ids[len(prompt) : end]

    return decode


def best(logits):
    return int(logits.argmax())


def first_finding(subject, only, **options):
    return losscheck.check_decoder(subject, greedy=True, only=only, **options).findings[0]


def test_each_ending_of_a_round_is_counted():
    finding = first_finding(decoder(best), EVERY_DEPTH)
    assert finding.verdict == "pass"
    assert len(finding.details["rejections"]) == 3 and min(finding.details["rejections"]) >= 6
    assert finding.details["bonus_tokens"] == finding.details["full_acceptances"] >= 6
    assert "num_draft_tokens" not in finding.message


def test_a_decoder_with_no_bonus_token_is_not_held_to_one():
    finding = first_finding(decoder(best, bonus=None), EVERY_DEPTH)
    assert (finding.verdict, finding.details["bonus_tokens"]) == ("pass", 0)
    assert len(finding.details["rejections"]) == 3


def test_drafts_that_are_never_accepted_leave_the_bonus_token_untested():
    def decode(target_fn, prompt, max_new_tokens):
        ids = list(prompt)
        for _ in range(max_new_tokens):
            logits = target_fn(ids)[-1]
            wrong = (best(logits) + 1) % len(logits)
            ids.append(best(target_fn([*ids, wrong, wrong])[-3]))
        return ids[len(prompt) :]

    finding = first_finding(partial(decode, prompt=[0, 1], max_new_tokens=12), EVERY_DEPTH)
    assert finding.verdict == "inconclusive"
    assert "a rejection at depth 2 (0)" in finding.message
    assert "the full acceptance of 2 drafts" in finding.message


def test_a_wrong_bonus_token_is_named_in_a_worker_too():
    finding = first_finding(decoder(best, bonus=-2), GREEDY, workers=1)
    assert "only the bonus token" in finding.cause and "previous position's row" in finding.cause
    assert "num_draft_tokens" not in finding.message


def test_a_lost_token_of_the_prompt_is_named():
    finding = first_finding(decoder(best, score=lambda ids: ids[1:]), GREEDY)
    assert "did not see 1 token of the prompt" in finding.cause


def test_a_tree_scored_as_a_chain_is_not_blamed_on_its_verifier():
    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        ids, end = list(prompt), len(prompt) + max_new_tokens
        while len(ids) < end:
            siblings = draft_fn(ids)[-1].topk(2).indices.tolist()
            first, *after = target_fn(ids + siblings)[-3:].argmax(-1).tolist()
            ids += [first, after[siblings.index(first)]] if first in siblings else [first]
        return ids[len(prompt) : end]

    assert "the input still held 1 rejected draft" in first_finding(decode, GREEDY).cause


@pytest.mark.parametrize(
    ("restore", "words"),
    [
        (lambda old, new: new | {"recurrent": old["recurrent"]}, "state lacked the last 1 token"),
        (lambda old, new: new | {"convolution": old["convolution"]}, "convolution state lacked"),
    ],
)
def test_a_wrong_recurrent_state_is_traced(restore, words):
    def decode(target_stateful, prompt, max_new_tokens):
        ids, (logits, state) = list(prompt), target_stateful(prompt)
        for _ in range(max_new_tokens):
            ids.append(best(logits[-1]))
            logits, after = target_stateful(ids[-1:], state)
            pairs = zip(state.layers, after.layers, strict=True)
            layers = tuple(new if "keys" in new else restore(old, new) for old, new in pairs)
            state = after._replace(layers=layers)
        return ids[len(prompt) :]

    subject = partial(decode, prompt=[1, 2, 3, 4, 5, 6], max_new_tokens=24)
    only = "greedy[hybrid: long prompts]"
    assert words in first_finding(subject, only, families="hybrid", max_samples=24).cause


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda rows, token: rows[-1].log_softmax(-1)[token] / math.log(2), "not to base e"),
        (lambda rows, token: rows[-2].log_softmax(-1)[token], "previous position's row"),
        (lambda rows, token: rows[-1].log_softmax(-1)[token - 1], "another token of the row"),
        (lambda rows, token: rows[-1].log_softmax(-1)[token] - 0.3, None),
    ],
)
def test_wrong_logprobs_are_read(value, words):
    def decode(target_fn, prompt, max_new_tokens):
        ids, logprobs = list(prompt), []
        for _ in range(max_new_tokens):
            rows = target_fn(ids)
            ids.append(int(rows[-1].softmax(-1).multinomial(1)))
            logprobs.append(float(value(rows, ids[-1])))
        return losscheck.Generation(token_ids=ids[len(prompt) :], logprobs=logprobs)

    (finding,) = losscheck.check_decoder(decode, only="logprobs[returned]").findings
    assert finding.verdict == "fail"
    assert words in finding.cause if words else finding.cause is None


def test_going_around_the_hooks_loses_only_the_explanation():
    def decode(target, prompt, max_new_tokens):
        ids = list(prompt)
        for _ in range(max_new_tokens):
            ids.append(int(target.forward(torch.tensor([ids])).logits[0, -1].argmin()))
        return ids[len(prompt) :]

    finding = first_finding(decode, "greedy[long prompts]")
    assert (finding.verdict, finding.cause) == ("fail", None)
    assert "could be watched" in finding.message


def test_the_replay_of_a_closure_runs():
    def plain(prompt, max_new_tokens):
        return [0] * max_new_tokens

    def make(token):
        return lambda prompt, max_new_tokens: [token] * max_new_tokens

    ones = make(1)
    (failed,) = losscheck.check_decoder(ones, baseline=plain, greedy=True, only=GREEDY).findings
    (again,) = eval(failed.replay, {"losscheck": losscheck, "ones": ones, "plain": plain}).findings
    assert (again.verdict, again.message) == ("fail", failed.message)


def test_the_replay_under_a_baseline_runs(tmp_path):
    file = tmp_path / "replayed.py"
    file.write_text(
        "def make(token):\n    return lambda prompt, max_new_tokens: [token] * max_new_tokens\n"
        "ones, twos = make(1), make(2)\n"
    )
    given = ["check", f"{file}:ones", "--baseline", f"{file}:twos", "--greedy", "--only", GREEDY]
    first = CliRunner().invoke(app, [*given, "--workers", "0"])
    replay = next(line for line in first.stdout.splitlines() if "Replay: " in line)
    again = CliRunner().invoke(app, [*shlex.split(replay)[2:], "--workers", "0"])
    assert first.exit_code == again.exit_code == 1
    assert replay in again.stdout
