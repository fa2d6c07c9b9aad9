"""llama.cpp's real server. engines/llamacpp.sh installs it and runs this.

Only the plain server gets the default budget; reports/llamacpp.md has every run at its defaults.
"""

from pathlib import Path

import pytest

from engines.llamacpp_cases import MODEL, audited, diagnosed
from losscheck.subjects.local import default_prompts
from losscheck.subjects.prompts import read_prompts

PROMPTS = Path(__file__).parents[1] / "fixtures" / "prompts.txt"


def failed(report):
    return {finding.check for finding in report.findings if finding.verdict == "fail"}


def test_the_plain_server_passes_and_its_defaults_are_reported():
    report = audited("plain", strict=True)
    report.assert_passed()
    assert any("hidden defaults (temperature 0.8, top_k 40" in note for note in report.notes)


def test_with_speculation_only_the_logprobs_fail():
    report = audited("speculative", max_tokens=200)
    assert failed(report) == {"logprobs"}, str(report)
    assert any("placeholder" in (finding.cause or "") for finding in report.findings)
    assert any(note.startswith("Speculation ran") for note in report.notes)


def test_the_unpermuted_conversion_fails():
    # Its odds grow tenfold every 35 sampled tokens, so proof takes about 230: allow twice that.
    report = audited("unpermuted", max_tokens=600, fill_budget=True)
    assert {"distribution", "greedy", "logprobs"} <= failed(report), str(report)


def test_q8_with_40_drafts_diverges_and_is_not_called_a_fault():
    # About one output in four diverges, and which ones do depends on the processor.
    prompts = [*default_prompts(), *read_prompts(PROMPTS)[:32]]
    for start in range(0, len(prompts), 4):
        report = diagnosed(model=MODEL, prompts=prompts[start : start + 4])
        assert not failed(report), str(report)
        if report.divergences:
            return
    pytest.fail(f"none of {len(prompts)} outputs diverged")
