"""The plugin as another project meets it."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITES = Path(__file__).parents[2] / "suites"

SUBJECTS = """
    import torch
    from losscheck import reference

    def sample(logits, temperature):
        return reference.sample(logits, temperature=temperature)

    def ignores_temperature(logits, temperature):
        return reference.sample(logits)

    def declines_temperature(logits, temperature):
        if temperature != 1:
            raise NotImplementedError("one temperature <only>")
        return reference.sample(logits)

    def ranks(logprobs, token_ids):
        return (logprobs > logprobs.gather(1, token_ids[:, None])).sum(-1)

    def ranks_by_width(logprobs, token_ids):
        return ranks(logprobs, token_ids) + (logprobs.shape[1] == 17)
"""
TESTS = """
    import os, pytest, torch, losscheck
    from subjects import *

    TWO = ["distribution[plain]", "distribution[temperature]"]

    @losscheck.parametrize_with_checks(
        [sample, ignores_temperature, declines_temperature], only=TWO, alpha=1e-3
    )
    def test_each(subject, check):
        check(subject)

    @losscheck.parametrize_with_checks(
        {"known": ignores_temperature, "mended": sample},
        only=TWO[1],
        expected_failures={"distribution[temperature]": "not written yet"},
    )
    def test_expected(check):
        check()

    @losscheck.parametrize_with_checks(ranks_by_width, only=["all[no ties]", "all[planted ties]"])
    def test_ranks(check):
        check()

    def test_fixture(losscheck_check, losscheck_reference):
        report = losscheck_check.check_verifier(losscheck_reference.verify, only="all[zeros]")
        assert (report.verdict, report.options["seed"]) == ("pass", 7)
        assert losscheck_check.ranks(ranks, ranks, only="all[no ties]", seed=1).options["seed"] == 1

    def test_fixture_fails(losscheck_check):
        losscheck_check(ignores_temperature, only=TWO)

    def test_too_little_evidence_fails(losscheck_check):
        losscheck_check.sampler(sample, only=TWO[0], method="sample", max_samples=20)

    def test_bad_usage(losscheck_check):
        losscheck_check(sample, colour="red")

    def test_models(losscheck_models, losscheck_check):
        target, draft = losscheck_models
        ids = torch.tensor([[0, 1]])
        assert not torch.equal(target(ids).logits, draft(ids).logits)
        assert losscheck_models.draft is draft

    def test_threads(losscheck_check):
        assert torch.get_num_threads() <= max(1, os.cpu_count() // 2)
"""
OUTCOMES = {
    "test_each[sample-distribution[plain]]": "passed",
    "test_each[sample-distribution[temperature]]": "passed",
    "test_each[ignores_temperature-distribution[plain]]": "passed",
    "test_each[ignores_temperature-distribution[temperature]]": "failure",
    "test_each[declines_temperature-distribution[plain]]": "passed",
    "test_each[declines_temperature-distribution[temperature]]": "skipped",
    "test_expected[known-distribution[temperature]]": "skipped",
    "test_expected[mended-distribution[temperature]]": "failure",
    "test_ranks[ranks_by_width-all[no ties]]": "passed",
    "test_ranks[ranks_by_width-all[planted ties]]": "passed",
    "test_ranks[ranks_by_width-together]": "failure",
    "test_fixture": "passed",
    "test_fixture_fails": "failure",
    "test_too_little_evidence_fails": "failure",
    "test_bad_usage": "failure",
    "test_models": "passed",
    "test_threads": "passed",
}


@pytest.fixture(autouse=True)
def no_inherited_worker(monkeypatch):
    for name in list(os.environ):
        if name.startswith("PYTEST_XDIST") or name.endswith("_NUM_THREADS"):
            monkeypatch.delenv(name)


def outcome(case):
    return next((tag.tag for tag in case if tag.tag != "properties"), "passed")


def test_a_project_under_two_workers(pytester):
    pytester.makepyfile(subjects=SUBJECTS, test_project=TESTS)
    flags = ["--losscheck-seed=7", "--losscheck-report=out", "--junitxml=junit.xml", "-rsx"]
    result = pytester.runpytest_subprocess("-n2", *flags)

    cases = {case.get("name"): case for case in ElementTree.parse("junit.xml").iter("testcase")}
    assert {name: outcome(case) for name, case in cases.items()} == OUTCOMES
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    output = result.stdout.str()
    assert "Replay: losscheck check subjects.py:ignores_temperature" in output
    assert "XFAIL test_project.py::test_expected[known-" in output
    assert "declined it (one temperature <only>)" in output
    assert "No one convention fits every scenario" in output
    assert "left out by only" not in cases["test_ranks[ranks_by_width-together]"][-1].text

    properties = cases["test_fixture_fails"].iter("property")
    properties = {tag.get("name"): tag.get("value") for tag in properties}
    assert properties["losscheck.verdict"] == "fail"
    assert "Replay: " in properties["losscheck.distribution[temperature]"]

    assert sorted(os.listdir("out")) == ["report.html", "report.json"]
    report = json.loads(Path("out/report.json").read_text())
    verdicts = {
        (finding["details"].get("test", "").partition("::")[2], finding["verdict"])
        for finding in report["findings"]
    }
    assert report["verdict"] == "fail"
    assert verdicts >= {
        ("test_each[sample-distribution[plain]]", "pass"),
        ("test_each[ignores_temperature-distribution[temperature]]", "fail"),
        ("test_expected[known-distribution[temperature]]", "warning"),
        ("test_ranks[ranks_by_width-together]", "fail"),
        ("test_too_little_evidence_fails", "inconclusive"),
        ("", "error"),
    }
    assert "one temperature &lt;only&gt;" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_project_that_does_not_use_it_is_left_alone(pytester):
    pytester.makepyfile(
        """
        import os, sys, pytest

        @pytest.mark.parametrize("check", [1, 2])
        def test_untouched(check, request):
            assert "losscheck.plugin.hooks" in sys.modules
            assert not {"torch", "numpy", "pydantic", "transformers"} & set(sys.modules)
            assert "OMP_NUM_THREADS" not in os.environ
            assert check in (1, 2) and not request.node.user_properties
        """
    )
    result = pytester.runpytest_subprocess("-n2", "-p", "no:hypothesispytest")
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("=* losscheck =*")


def test_a_report_folder_that_cannot_be_written_stops_the_run_at_once(pytester):
    pytester.makepyfile(test_nothing="def test_nothing(): pass")
    result = pytester.runpytest_subprocess("--losscheck-report=test_nothing.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*cannot write a report in *test_nothing.py*"])


def test_the_suites_can_be_aimed_at_a_function(pytester, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pytester.makeconftest((SUITES / "conftest.py").read_text())
    pytester.makepyfile(
        subjects=SUBJECTS,
        test_suite="""
        import pytest
        from losscheck import reference

        @pytest.mark.subjects(reference.sample, only=["all[plain]", "all[temperature]"])
        def test_scenarios(subject, check):
            check(subject)

        @pytest.mark.subjects([reference.sample])
        def test_whole(subject, losscheck_check):
            assert subject.__name__ == "ignores_temperature"

        @pytest.mark.subjects([reference.verify])
        def test_another_kind(subject):
            assert False

        def test_unmarked():
            assert False
        """,
    )
    result = pytester.runpytest_subprocess("--losscheck-subject=subjects.py:ignores_temperature")
    result.assert_outcomes(passed=2, failed=1, deselected=2)
