"""vLLM's real server. engines/vllm_server.sh builds it and runs this."""

import shlex

import pytest

import losscheck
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
from engines.serving import serving, vllm_command, vllm_speculation
from losscheck.subjects.waves import load_waves

DRAFT = vllm_speculation("draft_model", model="{draft}")
NGRAM = vllm_speculation("ngram", prompt_lookup_max=3, prompt_lookup_min=1)
# Blocks hold 128 tokens. These fit two whole contexts, but not the 40 requests of `pressure`.
SMALL_CACHE = ("--num-gpu-blocks-override", "160")
# Its recurrent layers take only bfloat16, and need Triton to cache prefixes while speculating.
UNCACHED = "--no-enable-prefix-caching"


def test_the_whole_suite_passes():
    report = checked(serve=vllm_command(*SMALL_CACHE))
    report.assert_passed()
    assert noted(report, "The prefix cache served") and noted(report, "The server preempted")


@pytest.mark.parametrize(
    ("family", "dtype", "speculation"),
    [
        pytest.param("attention", "bfloat16", DRAFT, id="draft"),
        pytest.param("window", "float32", NGRAM, id="ngram"),
        pytest.param("moe", "bfloat16", [], id="moe"),
        pytest.param("hybrid", "bfloat16", [], id="hybrid"),
        pytest.param("hybrid", "bfloat16", [*vllm_speculation("mtp"), UNCACHED], id="mtp"),
        pytest.param("eagle3", "float32", vllm_speculation("eagle3", model="{eagle3}"), id="eagle"),
    ],
)
def test_each_family_and_drafter_passes(family, dtype, speculation):
    command = vllm_command(*speculation, "--max-model-len", str(SMALL_CONTEXT), dtype=dtype)
    report = checked(serve=command, family=family, max_tokens=SMALL)
    report.assert_passed()
    assert noted(report, "Speculation ran") == bool(speculation)


def death_of(report):
    assert report.verdict == "error"
    return next(f.message for f in findings(report, "error") if "stopped answering" in f.message)


def test_the_expand_fault_is_not_passed():
    # The settings are read from memory that was never written, so the engine may also die of them.
    report = checked(
        serve=vllm_command(*DRAFT, faults=["expand"]), only=scenarios("plain"), max_tokens=SMALL
    )
    assert "distribution" in failed(report) or death_of(report)


def test_the_min_tokens_fault_is_caught():
    # It changes about 1 greedy token in 200, and these scenarios have some 2,500.
    others = ("top_k", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    only = scenarios("min_new_tokens", *(f"{name}+min_new_tokens" for name in others))
    command = vllm_command(*DRAFT, "--max-model-len", str(SMALL_CONTEXT), faults=["min_tokens"])
    assert "greedy" in failed(checked(serve=command, only=only))


def test_the_offset_fault_kills_the_engine_under_pressure():
    # Its seeded prompts are longer than a step. In a mixed batch, one is split only by chance.
    report = checked(serve=vllm_command(faults=["offset"]), only=scenarios("pressure"))
    assert "in flight" in death_of(report)


def test_the_convolution_fault_is_not_passed():
    command = vllm_command(*NGRAM, UNCACHED, dtype="bfloat16", faults=["convolution"])
    report = checked(serve=command, family="hybrid", only=scenarios("greedy"))
    assert "greedy" in failed(report) or death_of(report)


def test_the_requests_that_meet_the_top_k_fault_are_saved_and_kill_it_again(probe):
    faulty = vllm_command(*DRAFT, faults=["top_k"])
    with serving(faulty, **probe.paths) as url:
        words = shlex.split(death_of(audited(url, probe)).partition("resend with: ")[2])
    saved = words[words.index("--resend") + 1]
    assert any(r.settings.top_k for wave in load_waves(saved) for r in wave.requests)
    with serving(faulty, **probe.paths) as url:
        again = losscheck.audit(url, model=str(probe.paths["target"]), resend=saved)
    assert again.verdict == "error"
