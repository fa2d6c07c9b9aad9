"""The real `transformers serve`. engines/transformers_serve.sh installs it and runs this."""

from engines.results import audited, failed, findings
from engines.serving import transformers_server


def test_an_audit_fails_it_for_not_sampling(probe):
    with transformers_server(probe.paths["target"]) as url:
        report = audited(url, probe)
    assert "distribution" in failed(report)
    assert any("greed" in (finding.cause or "") for finding in findings(report, "fail"))
