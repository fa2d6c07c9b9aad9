"""mlx-lm's real server. engines/mlx_lm.sh installs it and runs this."""

import pytest

from engines.results import SMALL, audited, checked, failed, findings, scenarios
from engines.serving import mlx_lm_command, mlx_lm_server


def test_an_audit_fails_its_logprobs_alone(probe):
    with mlx_lm_server(probe.paths["target"]) as url:
        report = audited(url, probe, stress=False)
    assert failed(report) == {"logprobs"}
    assert all("do not spell" in finding.message for finding in findings(report, "fail"))


@pytest.mark.parametrize(
    ("family", "flags"),
    [("attention", ["--draft-model", "{draft}"]), ("window", []), ("moe", [])],
    ids=["draft", "window", "moe"],
)
def test_each_family_passes_without_logprobs_and_penalties(family, flags):
    # At 200 tokens a second, it gets few scenarios.
    only = scenarios("greedy", "top_k+top_p", "eos", "unseeded batch", "conversations")
    report = checked(
        serve=mlx_lm_command(*flags), family=family, only=only, skip="logprobs", max_tokens=SMALL
    )
    report.assert_passed()
