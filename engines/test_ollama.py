"""Ollama's real server. engines/ollama.sh installs it and runs this."""

import pytest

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
from engines.serving import ollama_server


def server(probe, *modelfile):
    lines = (f"PARAMETER num_ctx {SMALL_CONTEXT}", *modelfile)
    return ollama_server(probe.paths["target_gguf"], *lines, OLLAMA_NUM_PARALLEL="4")


def test_an_audit_gets_past_its_template_and_hidden_defaults(probe):
    with server(probe, 'TEMPLATE "ppp{{ .Prompt }}aaa"', "PARAMETER top_k 3") as url:
        report = audited(url, probe, stress=False)
    report.assert_passed()
    assert noted(report, "/api/generate") and noted(report, "hidden defaults")


def test_the_suite_passes(probe):
    with server(probe) as url:
        checked(url, probe=probe.directory, max_tokens=SMALL).assert_passed()


@pytest.mark.parametrize("family", ["hybrid", "moe"])
def test_its_own_runner_passes_but_for_the_penalties(probes, family):
    sound = scenarios("greedy", "top_k+top_p", "unseeded batch", "conversations", "output lengths")
    with server(probe := probes(family)) as url:
        checked(url, probe=probe.directory, only=sound, max_tokens=SMALL).assert_passed()
        report = checked(
            url, probe=probe.directory, only="greedy[presence_penalty]", max_tokens=SMALL
        )
    assert "is ignored" in findings(report, "fail")[0].cause


def test_its_sliding_window_fails_only_past_the_window(probes):
    with server(probe := probes("window")) as url:
        options = {"probe": probe.directory, "only": scenarios("output lengths")}
        assert "logprobs" in failed(checked(url, **options, max_tokens=SMALL))
        checked(url, **options, max_tokens=SMALL, max_context=128).assert_passed()
