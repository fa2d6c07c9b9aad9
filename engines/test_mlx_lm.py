"""mlx-lm's real server. engines/mlx_lm.sh installs it and runs this."""

from engines.results import audited, failed, findings
from engines.serving import mlx_lm_server


def test_an_audit_fails_its_logprobs_alone(probe):
    with mlx_lm_server(probe.paths["target"]) as url:
        report = audited(url, probe, stress=False)
    assert failed(report) == {"logprobs"}
    assert all("do not spell" in finding.message for finding in findings(report, "fail"))
