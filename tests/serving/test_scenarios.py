"""Every scenario, small, on the honest engine: what it sends, and that it passes."""

import pytest

import losscheck
from losscheck.checks.server.scenarios import SCENARIOS
from losscheck.probes import write_probe
from losscheck.reference.engine import Parts, serve
from losscheck.reference.engine.api import Api

CONTEXT, TOKENS = 512, 24_000


@pytest.fixture(scope="module")
def run(probe):
    """The report, and the requests that the engine saw."""
    seen = []

    class Recording(Api):
        def submit(self, params):
            seen.append(params)
            return super().submit(params)

    parts = Parts(context=CONTEXT, api=Recording)
    with serve(probe.paths["target"], probe.paths["draft"], parts=parts) as url:
        options = {"probe": probe.directory, "max_tokens": TOKENS}
        return losscheck.check_server(url, **options), seen


def test_every_scenario_is_judged_and_passes(run):
    report, _ = run
    assert [each.label for each in report.findings if each.verdict != "pass"] == []
    assert {each.scenario for each in report.coverage if each.judged} == {s.name for s in SCENARIOS}


def test_lengths_lie_on_both_sides_of_each_power_and_at_the_limit(run):
    _, seen = run
    lengths = {len(each.prompt) for each in seen}
    assert {power + side for power in (16, 32, 64, 128, 256) for side in (-1, 1)} <= lengths
    assert max(len(each.prompt) + each.max_tokens for each in seen) == CONTEXT
    assert set(range(1, 18)) <= {each.max_tokens for each in seen}


def test_each_kind_of_request_arrives(run):
    _, seen = run
    for field in ("stream", "stop", "structured_outputs", "prompt_logprobs", "stop_token_ids"):
        assert any(getattr(each, field) for each in seen), field
    assert any(each.n > 1 for each in seen)
    assert any("temperature" not in each.model_fields_set and each.top_k for each in seen)


@pytest.mark.parametrize("family", ["attention", "window", "hybrid", "moe"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_engine_computes_each_family(tmp_path, family, dtype):
    probe = write_probe(tmp_path, family)
    with serve(probe.paths["target"], probe.paths["draft"], dtype=dtype) as url:
        only = "all[shared prefixes]"
        report = losscheck.check_server(
            url, probe=tmp_path, dtype=dtype, only=only, max_tokens=TOKENS
        )
    assert report.verdict == "pass"
    assert "logprobs" in {each.check for each in report.findings}
