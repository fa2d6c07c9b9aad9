"""mlx-lm's real server. engines/mlx_lm.sh installs it and runs this."""

import pytest

from engines.results import SMALL, audited, checked, failed, findings, scenarios
from engines.serving import mlx_lm_command, mlx_lm_server


def test_an_audit_fails_its_logprobs_alone(probe):
    with mlx_lm_server(probe.paths["target"]) as url:
        report = audited(url, probe, stress=False)
    assert failed(report) == {"logprobs"}
    assert all("do not spell" in finding.message for finding in findings(report, "fail"))


def greedy_and_filtered(*flags, family="attention"):
    """At 200 tokens a second, it gets few scenarios."""
    only = scenarios("greedy", "top_k+top_p")
    command = mlx_lm_command(*flags)
    return checked(serve=command, family=family, only=only, skip="logprobs", max_tokens=SMALL)


@pytest.mark.parametrize("family", ["window", "moe"])
def test_each_family_passes_but_for_its_logprobs(family):
    greedy_and_filtered(family=family).assert_passed()


def test_a_draft_model_passes_only_without_the_prompt_cache():
    greedy_and_filtered("--draft-model", "{draft}", "--prompt-cache-size", "0").assert_passed()
    assert "greedy" in failed(greedy_and_filtered("--draft-model", "{draft}"))
