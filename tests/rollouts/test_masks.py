"""A masked token is context, and never evidence."""

import functools
import json

import pytest
import torch

import losscheck
from losscheck.faults import transcripts
from losscheck.settings import Settings, contexts_along, process_logits
from tests.judges import toys
from tests.rollouts.batch import labelled, saved

EOS, TURN = 119, 16
TOOL = [EOS, 3, 3, 3, 9, 9]


@functools.cache
def two_turns(distribution=transcripts.honest, lines=80, **given):
    """Each turn is a request of its own. The tool's result holds an EOS, and padding follows."""
    settings, model = Settings(**given), toys.model()
    rows = [
        {"prompt_token_ids": prompt, "token_ids": [], "logprobs": [], "ranks": []}
        | {"top_logprobs": [], "loss_mask": []}
        for prompt in toys.prompts(lines)
    ]
    for seed, after in enumerate([TOOL, [0, 0]]):
        prompts = [row["prompt_token_ids"] + row["token_ids"] for row in rows]
        turn = transcripts.record(
            model, settings, distribution, prompts=prompts, length=TURN, seed=seed
        )
        for row, prompt, line in zip(rows, prompts, turn, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + line.token_ids])).logits[
                    0, len(prompt) - 1 : -1
                ]
            contexts = contexts_along(prompt, line.token_ids)
            values = process_logits(logits, settings, contexts).log_softmax(-1)
            own = values[range(TURN), line.token_ids]
            best = zip(*(each.tolist() for each in values.topk(8)), strict=True)
            row["token_ids"] += line.token_ids + after
            row["loss_mask"] += [1] * TURN + [0] * len(after)
            row["logprobs"] += own.tolist() + [0.0] * len(after)
            row["ranks"] += (logits >= logits[range(TURN), line.token_ids][:, None]).sum(1).tolist()
            row["ranks"] += [1] * len(after)
            row["top_logprobs"] += [[*zip(ids, top, strict=True)] for top, ids in best]
            row["top_logprobs"] += [[(50, -0.1), (51, -3.0)]] * len(after)
    stated = {"temperature": 1.0, "max_new_tokens": TURN, "eos_token_ids": [EOS]} | given
    return [row | {"settings": stated} for row in rows]


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def audit(tmp_path, rows, model=True):
    path = saved(tmp_path / "run.jsonl", rows)
    return losscheck.audit(path, model=toys.model() if model else None, dtype="float32")


@pytest.mark.parametrize("model", [True, False])
@pytest.mark.parametrize("temperature", [1.0, 0])
def test_an_audit_passes_masked_lines_and_counts_only_the_rest(tmp_path, model, temperature):
    report = audit(tmp_path, two_turns(temperature=temperature), model)
    assert {each.verdict for each in report.findings} == {"pass"}, report
    assert sum(each.tokens for each in report.coverage) == 80 * 2 * TURN


@pytest.mark.parametrize("temperature", [1.0, 0])
def test_the_same_lines_fail_without_their_mask(tmp_path, temperature):
    rows = [
        row | {"settings": {"temperature": temperature}}
        for row in two_turns(temperature=temperature)
    ]
    assert (
        audit(tmp_path, without(rows, "loss_mask", "logprobs", "top_logprobs", "ranks")).verdict
        == "fail"
    )


@pytest.mark.parametrize("temperature", [1.0, 0])
def test_a_fault_among_masked_tokens_is_still_found(tmp_path, temperature):
    rows = two_turns(transcripts.changed(temperature=2.0), temperature=temperature)
    report = audit(tmp_path, without(rows, "logprobs", "top_logprobs", "ranks"))
    assert labelled(report, "distribution" if temperature else "greedy").verdict == "fail"


@pytest.mark.parametrize("temperature", [1.0, 0])
def test_a_penalty_starts_anew_with_each_turn(tmp_path, temperature):
    rows = two_turns(temperature=temperature, presence_penalty=1.5, lines=20)
    assert "fail" not in {each.verdict for each in audit(tmp_path, without(rows, "ranks")).findings}


def test_a_turn_over_the_budget_fails(tmp_path):
    rows = [row | {"settings": {"max_new_tokens": TURN - 1}} for row in two_turns(temperature=0)]
    assert labelled(audit(tmp_path, rows, model=False), "length").verdict == "fail"


def test_dropped_rollouts_do_not_count_but_a_file_of_them_is_refused(tmp_path):
    rows = two_turns(temperature=0)
    dropped = [row | {"loss_mask": [0] * len(row["token_ids"])} for row in rows]
    assert audit(tmp_path, rows[:40] + dropped[40:]).verdict == "pass"
    with pytest.raises(losscheck.UsageError, match="the mask leaves no token"):
        audit(tmp_path, dropped)


@pytest.mark.parametrize("model", [True, False])
def test_diagnose_blames_no_one_for_what_a_tool_said(tmp_path, model):
    rows = two_turns(temperature=0)[:12]
    cut = {name: value[: TURN + 2] for name, value in rows[0].items() if isinstance(value, list)}
    other = rows[0] | cut | {"token_ids": [*cut["token_ids"][:-1], 77]}
    report = losscheck.diagnose(
        baseline=saved(tmp_path / "a.jsonl", rows),
        candidate=saved(tmp_path / "b.jsonl", [other, *rows[1:]]),
        model=toys.model() if model else None,
        dtype="float32",
    )
    assert (report.verdict, report.divergences) == ("pass", []), report
    assert labelled(report, "greedy[masked tokens]").verdict == "warning"


def test_rollouts_with_no_known_column_of_the_trainers_are_told_how_to_name_it(tmp_path):
    row = {"token_ids": [1, 2], "logprobs": [-1.0, 0.0], "loss_mask": [1, 0], "actor": [-9.0, 0.0]}
    (path := tmp_path / "step.jsonl").write_text(json.dumps(row))
    assert any("--field trainer_logprobs=" in line for line in losscheck.audit(path).untested)
