"""llama.cpp's real server. engines/llamacpp.sh installs it and runs this.

SmolLM2 is slow, so it is served only where the point is a real tokenizer or real rounding.
"""

from pathlib import Path

import pytest

from engines import llamacpp_cases as smollm2
from engines.results import (
    SMALL,
    SMALL_CONTEXT,
    audited,
    checked,
    failed,
    findings,
    noted,
    scenarios,
)
from engines.serving import llamacpp_command, serving
from losscheck.subjects.prompts import built_in_prompts, read_prompts

PROMPTS = Path(__file__).parents[1] / "fixtures" / "prompts.txt"

THREE_DRAFTS = ("-td", "1", "--spec-draft-p-min", "0", "--spec-draft-n-max", "3")
DRAFT = ("--spec-type", "draft-simple", "-md", "{draft_gguf}", *THREE_DRAFTS)
MTP = ("--spec-type", "draft-mtp", *THREE_DRAFTS)
NGRAM = (
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", "4"),
)


def command(*flags, slots=4, context=SMALL_CONTEXT, **options):
    return llamacpp_command("-np", str(slots), "-c", str(slots * context), *flags, **options)


def test_the_whole_suite_passes():
    report = checked(serve=command(context=8192))
    report.assert_passed()
    assert noted(report, "The prefix cache served")


def small_check(serve, family):
    # With recurrent layers, it aborts if a prompt is exactly what a slot holds.
    skip = scenarios("evicted prefixes") if family == "hybrid" else None
    return checked(serve=serve, family=family, skip=skip, max_tokens=SMALL)


@pytest.mark.parametrize("family", ["window", "hybrid", "moe"])
def test_each_family_passes(family):
    small_check(command(), family).assert_passed()


@pytest.mark.parametrize(
    ("family", "serve"),
    [
        pytest.param("attention", command(*DRAFT), id="draft"),
        pytest.param("window", command(*NGRAM), id="ngram"),
        pytest.param("hybrid", command(*MTP, slots=1, model="{mtp_gguf}"), id="mtp"),
    ],
)
def test_with_speculation_only_the_logprobs_fail(family, serve):
    report = small_check(serve, family)
    assert failed(report) == {"logprobs"} and not findings(report, "error")
    assert any("placeholder" in (finding.cause or "") for finding in findings(report, "fail"))
    assert noted(report, "Speculation ran")


def test_its_mtp_head_fails_with_several_slots():
    report = checked(
        serve=command(*MTP, model="{mtp_gguf}"), family="hybrid", only=scenarios("greedy")
    )
    assert failed(report) == {"greedy"}
    assert "requests at once" in findings(report, "fail")[0].cause


def test_a_default_audit_passes_with_its_serving_scenarios(probe):
    with serving(command(), **probe.paths) as url:
        report = audited(url, probe)
    report.assert_passed()
    assert noted(report, "The prefix cache served")


def test_a_real_model_passes_and_the_defaults_are_reported():
    report = smollm2.audited("plain", strict=True, stress=False)
    report.assert_passed()
    assert noted(report, "hidden defaults (temperature 0.8, top_k 40")


def test_the_unpermuted_conversion_fails():
    # Its odds grow tenfold every 35 sampled tokens, so proof takes about 230: allow twice that.
    report = smollm2.audited("unpermuted", max_tokens=600, fill_budget=True, stress=False)
    assert {"distribution", "greedy", "logprobs"} <= failed(report), str(report)


def test_q8_with_40_drafts_diverges_and_is_not_called_a_fault():
    # About one output in four diverges, and which ones do depends on the processor.
    prompts = [*built_in_prompts(chat=True), *read_prompts(PROMPTS)[:32]]
    for start in range(0, len(prompts), 4):
        report = smollm2.diagnosed(model=smollm2.MODEL, prompts=prompts[start : start + 4])
        # Its logprobs under speculation are a real fault, which has a test of its own.
        assert failed(report) <= {"logprobs"}, str(report)
        assert all(each.cause != "fault" for each in report.divergences)
        if report.divergences:
            return
    pytest.fail(f"none of {len(prompts)} outputs diverged")
