"""Two transcripts and a model: the contract's table of causes."""

import copy

import pytest
import torch

from losscheck.judges.greedy import findings
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.models.loading import ModelCopies
from losscheck.settings import Settings, process_logits
from losscheck.subjects.local import open_local
from losscheck.subjects.source import Request
from losscheck.transcript import Generation
from tests.diagnose import lab
from tests.diagnose.lab import causes, decode, prompts, straying, target, verdicts


def honest(count=1, budget=12):
    return decode(target(), prompts(count), budget)


def near_tie(low, high):
    """A prompt whose first token has a runner-up between `low` and `high` nats behind."""
    rows = prompts(2000)
    top = target()(input_ids=torch.tensor(rows)).logits[:, -1].topk(2).values
    margins = (top[:, 0] - top[:, 1]).tolist()
    return next([row] for row, margin in zip(rows, margins, strict=True) if low < margin < high)


def flipped(low, high, later=None):
    rows = near_tie(low, high)
    gaps = {0: low} | (later or {})
    return decode(target(), rows, 8), decode(target(), rows, 8, straying(gaps))


def test_equal_outputs_pass_without_a_low_precision(judge, monkeypatch):
    monkeypatch.delattr(ModelCopies, "at")
    result = judge(honest(), honest())
    assert (result.exit_code, result.report["divergences"]) == (0, [])
    assert "too short" in result.report["untested"][0]


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_a_fault_is_laid_on_its_own_side(judge, side):
    good, bad = honest(), decode(target(), prompts(1), 12, straying({4: 3.0}))
    sides = (bad, good) if side == "baseline" else (good, bad)
    result = judge(*sides)
    (found,) = result.report["divergences"]
    assert (result.exit_code, causes(result.report)) == (1, [(4, "fault", side)])
    assert [found["baseline_token"], found["candidate_token"]] == [
        lines[0]["token_ids"][4] for lines in sides
    ]
    assert found["margin"] >= 3
    failed = next(one for one in result.report["findings"] if one["scenario"] == side)
    assert failed["witness"]["prefix"] == good[0]["token_ids"][:4]
    assert failed["replay"].startswith("losscheck diagnose --baseline ")
    assert "--json" not in failed["replay"]


def test_two_different_faults_at_one_position(judge):
    first, second = (decode(target(), prompts(1), 6, straying({2: gap})) for gap in (3, 6))
    assert causes(judge(first, second).report) == [(2, "fault", "both")]


def test_a_fault_that_both_sides_share_fails(judge):
    bad = decode(target(), prompts(1), 12, straying({4: 3.0}))
    result = judge(bad, bad)
    assert (result.exit_code, result.report["divergences"]) == (1, [])


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        ((), "rounding", 0),
        (("--dtype", "bf16"), "rounding", 0),
        (("--dtype", "float32"), "fault", 1),
        (("--logit-tolerance", "0.1"), "rounding", 0),
        (("--logit-tolerance", "0.06"), "unknown", 3),
        (("--logit-tolerance", "0.01"), "fault", 1),
        (("--dtype", "fp32", "--logit-tolerance", "0.1"), "rounding", 0),
    ],
)
def test_one_gap_is_judged_by_the_precision_given(judge, flags, cause, code):
    result = judge(*flipped(0.08, 0.09), *flags)
    assert (result.report["divergences"][0]["cause"], result.exit_code) == (cause, code)


def test_a_fault_after_an_harmless_flip_fails(judge):
    result = judge(*flipped(0.02, 0.03, later={5: 3.0}))
    assert (result.exit_code, causes(result.report)) == (1, [(0, "rounding", None)])
    assert "fault at token 5" in result.report["divergences"][0]["explanation"]


def test_equal_logits_are_a_tie_and_the_table_shows_it(judge, tmp_path):
    model = copy.deepcopy(target())
    first = decode(model, prompts(1), 1)
    (token,) = first[0]["token_ids"]
    model.lm_head.weight[token - 1] = model.lm_head.weight[token]
    second = [first[0] | {"token_ids": [token - 1]}]
    flags = ("--dtype", "float32", "--batch-sizes", "1,8", "--layers")
    result = judge(first, second, *flags, model=lab.save(model, tmp_path / "tied"))
    assert (result.exit_code, causes(result.report)) == (0, [(0, "tie", None)])
    _, shapes, layers = result.report["divergences"][0]["tables"]
    assert {row[0] for row in shapes["rows"]} == {"float32", "float16", "bfloat16"}
    assert ["float32", "padded batch of 8"] in [row[:2] for row in shapes["rows"]]
    assert {row[-1] for row in shapes["rows"] if row[0] == "bfloat16"} == {"tie"}
    assert layers["title"].startswith("Decode and prefill")


def test_a_recurrent_model_is_judged_though_it_has_no_shapes(judge, tmp_path):
    model = lab.build("mamba")
    first, second = (decode(model, prompts(1), 3, straying(gaps)) for gaps in ({}, {1: 1e-3}))
    result = judge(first, second, "--logit-tolerance", "9", model=lab.save(model, tmp_path / "m"))
    assert result.exit_code == 0
    assert "could not be reproduced" in result.report["divergences"][0]["explanation"]


@pytest.mark.parametrize(
    "named",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 3.0, "frequency_penalty": 1.0},
        {"logit_bias": {7: 8.0, 9: 8.0}},
    ],
)
def test_penalties_are_applied_and_ignoring_them_fails(judge, named):
    def penalised(logits, index, so_far):
        contexts = [(row[:5], row[5:]) for row in so_far.tolist()]
        return process_logits(logits, Settings(temperature=0, **named), contexts).argmax(1)

    good, bad = decode(target(), prompts(3), 40, penalised), honest(3, 40)
    for line in good + bad:
        line["settings"] |= named
    assert judge(good, good).exit_code == 0
    report = judge(good, bad).report
    (failed,) = [one for one in report["findings"] if one["scenario"] == "candidate"]
    assert failed["verdict"] == "fail"
    assert "ignored" in failed["cause"]
    assert verdicts(report)["greedy[baseline]"] == "pass"


def test_a_forbidden_token_is_a_fault_with_no_margin(judge):
    bad = honest(1, 1)
    good = decode(target(), prompts(1), 1, straying({0: 1e-6}))
    for line in good + bad:
        line["settings"] |= {"min_new_tokens": 4, "eos_token_ids": bad[0]["token_ids"]}
    report = judge(good, bad).report
    assert causes(report) == [(0, "fault", "candidate")]
    assert report["divergences"][0]["margin"] is None


def lenient(logits, index, so_far):
    top = logits.topk(2)
    return top.indices.gather(1, (top.values[:, :1] - top.values[:, 1:] < 0.2).long())[:, 0]


def test_leniency_fails_though_no_single_flip_does(judge):
    sides = honest(30, 40), decode(target(), prompts(30), 40, lenient)
    result = judge(*sides, "--explain", "0")
    found = verdicts(result.report)
    assert {cause for _, cause, _ in causes(result.report)} == {"rounding"}
    assert (found["greedy[candidate]"], found["greedy[candidate leniency]"]) == ("pass", "fail")
    assert found["greedy[baseline leniency]"] == "pass"
    stricter = judge(*sides, "--explain", "0", "--alpha", "1e-300")
    assert verdicts(stricter.report)["greedy[candidate leniency]"] == "inconclusive"


@pytest.mark.parametrize("noise", [0.0, 0.08])  # the second about doubles the flips
def test_extra_noise_within_the_allowance_is_noted_by_its_match_rate(noise):
    generator = torch.Generator().manual_seed(0)

    def noisy(logits, index, so_far):
        return (logits + noise * torch.randn(logits.shape, generator=generator)).argmax(1)

    made = decode(copy.deepcopy(target()).to(torch.bfloat16), prompts(150), 24, noisy)
    lines = [Generation(**line) for line in made]
    judgement = judge_greedy(lines, ModelCopies.of(target()), dtype="bfloat16")
    assert "fail" not in {finding.verdict for finding in judgement.findings}
    assert any("Match rate" in note for note in judgement.notes) == bool(noise), judgement.notes


def test_one_flip_repeated_is_not_fresh_evidence(judge):
    baseline, candidate = flipped(0.19, 0.2)
    found = verdicts(judge(baseline * 200, candidate * 200, "--explain", "0").report)
    assert "fail" not in found.values()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "cohere"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_honest_engine_passes(kind, dtype):
    """It casts its buffers too, and uses torch's own kernels and eager attention."""
    model = lab.build(kind)
    engine = copy.deepcopy(model).to(dtype)
    engine.config._attn_implementation = "eager"
    lines = [Generation(**line) for line in decode(engine, prompts(12), 24)]
    judgement = judge_greedy(lines, ModelCopies.of(model), dtype=dtype)
    assert {finding.verdict for finding in judgement.findings} == {"pass"}


def test_rounding_that_changes_an_expert_is_no_fault(monkeypatch):
    """Each output is short and judged alone, so that nothing else shows how wide errors get."""
    model = lab.build("mixtral")
    pair, engine = ModelCopies.of(model), copy.deepcopy(model).to(torch.bfloat16)
    engine.config._attn_implementation = "eager"
    rows = prompts(3000)
    logits = model(input_ids=torch.tensor(rows)).logits[:, -1]
    lines = [Generation(**line) for line in decode(engine, rows, 1)]
    far = [
        one for one, row in zip(lines, logits, strict=True) if row.max() - row[one.token_ids] > 0.3
    ]

    def fails():
        return sum(judge_greedy([one], pair).findings[0].verdict == "fail" for one in far)

    by_rates = fails()
    monkeypatch.setattr(findings, "has_router", lambda config: False)
    assert by_rates == 0 < fails()


def test_nothing_is_made_on_the_default_device():
    pair, (good, bad) = ModelCopies.of(target()), flipped(0.02, 0.03, later={5: 0.3})
    request = Request([1, 2], Settings(temperature=0), 6)
    with torch.device("meta"):
        (made,) = open_local("reference", pair, dtype="bf16").generate([request])
        lines = [made, Generation(**good[0]), Generation(**bad[0])]
        assert judge_greedy(lines, pair).findings[0].details["tokens"] == 22


def test_one_side_alone_fails_on_its_own_ids_only():
    (line,) = decode(target(), prompts(1), 12, straying({4: 3.0}))
    pair = ModelCopies.of(target())
    found = [
        judge_greedy([Generation(**line, retokenised=guessed)], pair).findings[0].verdict
        for guessed in (False, True)
    ]
    assert found == ["fail", "inconclusive"]
