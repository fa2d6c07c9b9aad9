"""Watching the toy: the rounds that are counted, the causes that are named, and the replay."""

import shlex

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
            size = target_fn(ids).shape[-1]
            wrong = (best(target_fn(ids)[-1]) + 1) % size
            ids.append(best(target_fn([*ids, wrong, wrong])[-3]))
        return ids[len(prompt) :]

    finding = first_finding(decode, EVERY_DEPTH)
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
