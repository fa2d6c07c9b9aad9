"""The judge on toy transcripts: honest, faulty, rounded, and awkwardly made."""

import json

import pytest
import torch

from losscheck.errors import UsageError
from losscheck.faults import transcripts as distributions
from losscheck.faults.logprobs import Reporter, correct
from losscheck.judges.judge import SampledJudge, merge
from losscheck.settings import ORDERS, Settings
from tests.judges.toys import PLAIN, edited, finding, judge, model, sampled

HOT = distributions.changed(temperature=1.5)


def test_a_pass_states_what_it_rules_out():
    judged = judge(sampled(), draft=model(noise=0.5))
    passed = finding(judged, "distribution")
    assert (judged.verdict, judged.tokens) == ("pass", 3000)
    assert passed.details["bound"] <= 0.05
    assert "resampling from p" in passed.message and "temperature x1.1" in passed.message
    assert passed.charts[-1].x[-1] == 3000


@pytest.mark.parametrize(
    ("settings", "distribution", "cause"),
    [
        (PLAIN, distributions.changed(temperature=1.2), "temperature is higher"),
        (PLAIN, distributions.changed(temperature=0.8), "temperature is lower"),
        (
            Settings(temperature=0.6),
            distributions.changed(temperature=1.0),
            "temperature is ignored",
        ),
        (PLAIN, distributions.changed(top_k=10), "top_k near 10"),
        (PLAIN, distributions.changed(top_p=0.9), "top_p near 0.9"),
        (PLAIN, distributions.changed(repetition_penalty=1.3), "unstated penalty"),
        (PLAIN, distributions.changed(logit_bias={7: 4.0}), "id 7 came"),
        (PLAIN, distributions.resamples_from_p, "drawn from p"),
        (PLAIN, distributions.sometimes(0.2, distributions.draft), "without being verified"),
        (PLAIN, distributions.sometimes(0.3, distributions.changed(temperature=0)), "greedily"),
        (PLAIN, distributions.sometimes(0.1, distributions.earlier_row), ""),
        (PLAIN, distributions.sometimes(0.05, distributions.next_id), "improbable tokens"),
        (PLAIN, distributions.sometimes(0.5, distributions.swaps_the_best_two), "second-best"),
        (Settings(top_p=0.7), distributions.drops_the_last_kept, "one token too few"),
    ],
)
def test_a_faulty_distribution_fails_with_its_cause(settings, distribution, cause):
    failed = finding(
        judge(sampled(settings, distribution, lines=80), draft=model(noise=0.5)), "distribution"
    )
    assert failed.verdict == "fail" and cause in failed.cause


def test_a_reused_random_number_fails():
    failed = finding(judge(sampled(lines=30, reuses_coin=True)), "distribution")
    assert failed.verdict == "fail" and "reused" in failed.cause


def test_too_few_tokens_are_inconclusive_and_say_how_many_would_do():
    found = finding(judge(sampled(lines=5)), "distribution")
    assert found.verdict == "inconclusive" and "in all should settle it" in found.message


def test_evidence_short_of_proof_forbids_a_pass():
    lines = sampled(PLAIN, distributions.sometimes(0.01, distributions.next_id), lines=1000)
    judged, hinted = SampledJudge(target=model(), logit_tolerance=0.0), False
    while lines and judged.verdict != "fail":
        judged.add(lines.pop() for _ in range(10))
        if 4 < finding(judged, "distribution").details["log_e_value"] < 14:
            hinted = True
            assert judged.verdict == "inconclusive"
    assert hinted and judged.verdict == "fail"


@pytest.mark.parametrize("order", ORDERS)
def test_every_engines_order_passes_unless_another_is_pinned(order):
    lines = sampled(
        Settings(temperature=0.5, top_k=4, top_p=0.85, min_p=0.1, order=order), lines=90
    )
    assert judge(lines).verdict == "pass"
    other = "sglang" if ORDERS[order][-1] == "temperature" else "llama.cpp"
    assert judge(lines, order=other).verdict == "fail"


def test_the_order_that_a_line_states_is_the_only_one_tried():
    lines = sampled(Settings(temperature=0.5, top_p=0.85, order="llama.cpp"), lines=90)

    def stating(order):
        return judge(edited(lines, settings=lines[0].settings | {"order": order}))

    assert stating("vllm").verdict == "fail"
    assert finding(stating("llama.cpp"), "distribution").details["order"] == "llama.cpp"
    assert stating("llama.cpp").verdict == "pass"


@pytest.mark.parametrize(
    ("used", "verdict"), [("ollama", "pass"), ("transformers", "pass"), ("sglang", "fail")]
)
def test_an_engine_with_two_samplers_may_follow_either(used, verdict):
    lines = sampled(Settings(temperature=1.5, top_k=6, top_p=0.6, order=used), lines=90)
    assert judge(edited(lines, settings=lines[0].settings | {"order": "ollama"})).verdict == verdict


def one_impossible_token():
    lines = sampled(Settings(top_k=5))
    last = lines[-1]
    worst = model()(torch.tensor([last.prompt_token_ids])).logits[0, -1].argmin()
    return [*lines[:-1], *edited([last], token_ids=[int(worst)])]


def test_one_impossible_token_is_proof_only_in_float32():
    lines = one_impossible_token()
    failed = finding(judge(lines), "support")
    assert failed.verdict == "fail" and failed.witness.token == lines[-1].token_ids[0]
    assert judge(lines, dtype=None).verdict == "pass"


def test_a_filter_that_leaks_fails_under_rounding():
    lines = sampled(Settings(top_k=5), distributions.sometimes(0.2, distributions.changed(top_k=0)))
    assert finding(judge(lines, dtype="bfloat16"), "support").verdict == "fail"


def coarsely_rounded(distribution=distributions.honest):
    """Rounds as the copy does, in steps of 0.5, but on a grid that moves with every row."""
    generator = torch.Generator().manual_seed(1)

    def rounded(step):
        moved = step.target - 100 + torch.rand(len(step.target), 1, generator=generator)
        return distribution(
            distributions.Step(moved.bfloat16().float(), step.settings, step.contexts)
        )

    return rounded


@pytest.mark.parametrize(
    "stated", [{}, {"temperature": 0.3}, {"top_k": 5}, {"temperature": 0.7, "top_p": 0.8}], ids=str
)
def test_coarse_rounding_is_not_a_fault(stated):
    lines = sampled(Settings(**stated), coarsely_rounded(), lines=500)
    assert judge(lines, target=model(offset=-100.0), dtype=None).verdict != "fail"
    if stated.keys() & {"top_k", "top_p"}:  # in float32, a token past a filter's edge is proof
        assert judge(lines).verdict == "fail"


def test_a_fault_shows_through_coarse_rounding():
    lines = sampled(PLAIN, coarsely_rounded(distributions.changed(temperature=1.15)))
    assert judge(lines, target=model(offset=-100.0), dtype="bfloat16").verdict == "fail"


def test_one_context_repeated_does_not_add_up_its_rounding_error():
    def always_the_same_error(step):
        return step.of((step.target - 200.2).bfloat16().float())  # steps of 1

    lines = sampled(PLAIN, always_the_same_error, prompts=[[1, 2]] * 5000, length=1)
    assert judge(lines).verdict == "fail"
    assert judge(lines, target=model(offset=-200.0), dtype="bfloat16").verdict != "fail"


def test_one_context_repeated_still_shows_a_fault_beyond_any_rounding():
    assert (
        judge(sampled(PLAIN, HOT, prompts=[[1, 2]] * 3000, length=1), dtype=None).verdict == "fail"
    )


def test_a_logit_tolerance_allows_that_error_and_no_gross_one():
    errors = torch.rand(120, generator=torch.Generator().manual_seed(0)) * 0.6 - 0.3
    lines = sampled(Settings(top_k=5), lambda step: step.of(step.target + errors))
    assert judge(lines).verdict == "fail"
    assert judge(lines, logit_tolerance=0.3).verdict != "fail"
    assert judge(sampled(PLAIN, HOT), logit_tolerance=0.3).verdict == "fail"


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("length", [2, 20])
def test_copies_of_a_line_are_one_draw(seeded, length):
    lines = sampled(lines=3, length=length) * 200
    if seeded:
        lines = edited(lines, settings={"temperature": 1.0, "seed": 5})
    assert judge(lines).verdict == "inconclusive"


def test_copies_among_other_lines_are_one_draw():
    lines = sampled(lines=20)
    judged = judge(lines + lines[:1] * 300)
    assert (judged.verdict, judged.tokens) == ("inconclusive", 400)


def test_lines_with_seeds_of_their_own_all_count():
    lines = [
        line.model_copy(update={"settings": {"temperature": 1.0, "seed": seed}})
        for seed, line in enumerate(sampled(lines=10))
    ]
    assert judge(lines).tokens == 200


def test_retokenised_text_never_fails():
    guessed = edited(
        sampled(Settings(top_k=3), distributions.changed(top_k=0), lines=30), retokenised=True
    )
    assert judge(guessed).verdict == "inconclusive"
    assert (
        judge(sampled() + edited(sampled(PLAIN, HOT), retokenised=True)).verdict == "inconclusive"
    )


def test_no_temperature_is_inconclusive_and_greedy_lines_are_not_judged_here():
    lines = sampled(lines=3)
    assert "no temperature" in finding(judge(edited(lines, settings={})), "distribution").message
    assert judge(edited(lines, settings={"temperature": 0})).findings() == []


def test_a_stopping_token_that_the_server_leaves_out_is_no_bias():
    common = torch.tensor([line.token_ids for line in sampled()]).flatten().bincount().argsort()
    stop = int(common[-12])
    lines = sampled(Settings(eos_token_ids=[stop]), lines=400)
    hidden = [
        edited([line], token_ids=line.token_ids[:-1], finish_reason="stop")[0]
        if line.token_ids[-1] == stop
        else line
        for line in lines
    ]
    assert judge(edited(hidden, finish_reason=None)).verdict == "fail"
    assert judge(hidden).verdict != "fail"


@pytest.mark.parametrize("distribution", [distributions.honest, HOT])
def test_shards_merge_to_the_same_findings(distribution):
    lines = sampled(Settings(top_p=0.95), distribution, prompts=[[1, 2], [3, 4]] * 20)
    lines = correct(Reporter(model()), lines)
    whole = judge(lines, dtype=None).findings()
    parts = [judge(lines, dtype=None, shard=(i, 3)).partial() for i in (2, 0, 1)]
    merged = merge(json.loads(json.dumps(parts, allow_nan=False)))
    assert [(f.label, f.verdict) for f in merged] == [(f.label, f.verdict) for f in whole]
    # The low-precision copy's batches differ, and with them a few of its roundings.
    assert merged[0].details["log_e_value"] == pytest.approx(
        whole[0].details["log_e_value"], rel=0.01
    )
    with pytest.raises(UsageError, match="exactly once"):
        merge([parts[0], parts[0], parts[1]])


def listed(settings, distribution=distributions.honest, convention="raw"):
    return correct(Reporter(model(), convention, alternatives=20), sampled(settings, distribution))


@pytest.mark.parametrize("settings", [PLAIN, Settings(temperature=0.7, top_k=5, top_p=0.9)])
def test_top_logprobs_stand_in_for_the_model(settings):
    assert judge(listed(settings), target=None).verdict == "pass"
    assert judge(listed(settings, HOT), target=None).verdict == "fail"


def test_placeholders_that_claim_certainty_do_not_pass():
    rest = dict.fromkeys(range(200, 219), -9999.0)
    lines = [
        line.model_copy(update={"top_logprobs": [{token: 0.0} | rest for token in line.token_ids]})
        for line in sampled(PLAIN, HOT, lines=60)
    ]
    found = finding(judge(lines, target=None), "distribution")
    assert found.verdict == "inconclusive" and "almost no choice" in found.message


def test_a_chosen_token_added_to_its_list_does_not_bias_the_bets():
    lines = correct(Reporter(model(), alternatives=6), sampled(lines=3000, length=1))
    for line in lines:
        line.top_logprobs[0][line.token_ids[0]] = line.logprobs[0]
    assert judge(lines, target=None).verdict == "pass"


def test_logprobs_that_may_be_processed_cannot_show_that_the_settings_were_used():
    lines = listed(Settings(temperature=0.6), convention="tempered")
    assert judge(lines, target=None).verdict == "inconclusive"


def test_a_second_server_catches_what_the_first_ones_logprobs_hide():
    other = model(noise=0.5)
    lines = correct(Reporter(other, alternatives=20), sampled(engine=other))
    assert judge(lines, target=None).verdict == "pass"
    judged = SampledJudge()
    judged.add(lines, reference=correct(Reporter(model(), alternatives=20), lines))
    assert judged.verdict == "fail"


@pytest.mark.parametrize(
    "keywords", [{"order": "x"}, {"convention": "x"}, {"shard": (2, 2)}, {"logit_tolerance": -1}]
)
def test_bad_options_are_refused(keywords):
    with pytest.raises(UsageError):
        SampledJudge(**keywords)


def test_an_id_outside_the_vocabulary_names_its_line():
    lines = sampled(lines=3)
    with pytest.raises(UsageError, match="generation 4 holds token id 999"):
        judge([*lines, *edited(lines[:1], token_ids=[999])])


def test_no_tensor_is_made_on_the_default_device():
    lines = correct(Reporter(model()), sampled(Settings(top_p=0.9), lines=3))
    low_precision, draft = model(torch.bfloat16), model(noise=0.5)
    with torch.device("meta"):
        assert judge(lines, dtype="bfloat16", low_precision=low_precision, draft=draft).tokens == 60
