"""One adapter on older releases of transformers. engines/transformers_releases.sh installs them."""

import functools
import subprocess
import sys

import pytest

from engines.transformers_scenarios import RELEASES, ROOT, SCENARIOS, environment_of, results_on

results = functools.cache(results_on)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_assisted_generation_fails_in_4_44(scenario):
    finding = results("4.44.2")["assisted"][scenario]["distribution"]
    assert (finding["verdict"], finding["method"]) == ("fail", "exact")


def test_the_report_names_the_cause_in_4_44():
    finding = results("4.44.2")["assisted"]["plain"]["distribution"]
    assert "chosen by argmax, but verified against the soft q" in finding["cause"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("release", ["4.50.3", "4.57.6"])
def test_assisted_generation_passes_in_later_releases(release, scenario):
    findings = results(release)["assisted"][scenario]
    assert findings["distribution"]["method"] == "exact"
    assert {findings[check]["verdict"] for check in findings.keys() - {"seconds"}} == {"pass"}


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "eos"])
@pytest.mark.parametrize("release", RELEASES)
def test_prompt_lookup_passes(release, scenario):
    finding = results(release)["prompt_lookup"][scenario]["distribution"]
    assert (finding["verdict"], finding["method"]) == ("pass", "exact")


@pytest.mark.parametrize("release", RELEASES)
def test_prompt_lookup_gives_nothing_after_a_prompt_that_ends_with_eos(release):
    """With no draft, these releases test the last token of the prompt as if it were one."""
    assert results(release)["after_eos"] == []
    stops = results(release)["stops"]
    assert stops["verdict"] == "fail" and "the output [] ends after 0 of" in stops["message"]


@pytest.mark.parametrize("release", RELEASES)
def test_the_reference_loop_works(release):
    """Only the tests that reach the cache or the models, where the releases differ."""
    selection = [
        "tests/reference/test_loop.py",
        "-k",
        "not (same or unconfident or none or unsuitable)",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
    # The newer huggingface_hub registers a pytest plugin that the older one lacks.
    environment = environment_of(release) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
