"""Each flag is a typed keyword of its command's function."""

import inspect
import json
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import typer

import losscheck
from losscheck.auditing.options import AuditOptions
from losscheck.cli.main import app
from losscheck.plugin.checker import Checker
from tests.subjects.stand_in import StandIn, serving
from tests.subjects.toy_language import pair, tokenizer

ROOT = Path(__file__).parents[1]
FUNCTIONS = {
    name: value
    for name in losscheck.__all__
    if inspect.isfunction(value := getattr(losscheck, name))
}
OF_COMMAND = {
    "audit": ["audit"],
    "diagnose": ["diagnose"],
    "check": [name for name in FUNCTIONS if name.startswith("check_")],
    "probe": ["write_probe"],
}
FOR_OUTPUT = {"--json", "--html", "--junit", "--markdown", "--list", "--verbose"}
SPELLED = {"--set": "settings", "--unbatched": "batched", "--against": "g"}  # as released
TAKE_OBJECTS = {"progress", "tokenizer", "server"}


def flags_of(command):
    """Each flag of `command` that is not for output, under the name of its keyword."""
    flags = {each.opts[0]: each for each in typer.main.get_command(app).commands[command].params}
    return {
        SPELLED.get(flag, re.sub("^--(no-)?", "", flag).replace("-", "_")): each
        for flag, each in flags.items()
        if flag.startswith("--") and flag not in FOR_OUTPUT
    }


def test_every_command_that_does_more_than_output_has_a_function():
    assert typer.main.get_command(app).commands.keys() == {*OF_COMMAND, "report"}


@pytest.mark.parametrize("command", OF_COMMAND)
def test_every_flag_is_a_keyword(command):
    signatures = [inspect.signature(FUNCTIONS[name]) for name in OF_COMMAND[command]]
    assert flags_of(command).keys() <= {name for each in signatures for name in each.parameters}


@pytest.mark.parametrize("command", ["audit", "diagnose"])
def test_every_keyword_is_a_flag_or_takes_an_object(command):
    keywords = inspect.signature(FUNCTIONS[command]).parameters.keys() - {"source"}
    assert keywords - TAKE_OBJECTS == flags_of(command).keys()


def test_every_option_of_an_audit_is_a_keyword():
    keywords = inspect.signature(losscheck.audit).parameters.keys() - {"source"}
    assert keywords == {each.name for each in fields(AuditOptions)}


def keywords_of(*functions):
    parameters = (p for each in functions for p in inspect.signature(each).parameters.values())
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_the_plugin_takes_the_keywords_that_it_hands_on():
    kinds = ("decoder", "verifier", "tree_verifier", "sampler", "ranks")
    of_checks = keywords_of(*(FUNCTIONS[f"check_{kind}"] for kind in kinds))
    assert of_checks <= keywords_of(Checker.__call__)
    every = of_checks | keywords_of(losscheck.audit, losscheck.check_server)
    # It makes a test of each scenario, and takes a server's command as the subject.
    assert every - keywords_of(losscheck.parametrize_with_checks) == {
        "fail_fast",
        "resend",
        "serve",
    }


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), Checker.__call__])
def test_a_public_function_spells_out_its_keywords(function):
    for each in inspect.signature(function).parameters.values():
        assert each.kind is not each.VAR_KEYWORD
        assert each.annotation is not each.empty or each.name == "self"


@pytest.mark.parametrize("kind", [losscheck.UsageError, TypeError])
def test_an_unknown_keyword_is_named_with_the_nearest(kind):
    with pytest.raises(kind, match="did you mean 'concurrency'"):
        losscheck.audit("a.jsonl", concurency=2)


def test_the_keywords_for_a_server_reach_it(monkeypatch, tmp_path):
    monkeypatch.setenv("THE_KEY", "a-made-up-key")
    (prompts := tmp_path / "prompts.txt").write_text("a dog\n")
    with serving(stand_in := StandIn(key="a-made-up-key")) as url:
        report = losscheck.audit(
            url,
            concurrency=16,
            served_model="mine",
            api_key_env="THE_KEY",
            timeout=60,
            prompt="the cat",
            prompts=prompts,
            max_tokens=8,
            max_new_tokens=2,
            record=tmp_path / "run.jsonl",
        )
    lines = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert report.verdict == "inconclusive"
    assert {body["model"] for _, body in stand_in.requests} == {"mine"}
    assert {"the cat", "a dog"} <= {line.get("prompt") for line in lines}
    assert lines[0]["sent"]["concurrency"] == 16


def drops_a_token(target, prompt, max_new_tokens):
    return losscheck.reference.decode_plain(target, prompt, max_new_tokens + 1, temperature=0)[1:]


@pytest.mark.parametrize(("candidate", "verdict"), [("reference", "pass"), (drops_a_token, "fail")])
def test_diagnose_takes_objects(candidate, verdict):
    report = losscheck.diagnose(
        candidate=candidate,
        model=pair().precise,
        tokenizer=tokenizer(),
        prompt="the cat",
        max_new_tokens=6,
        dtype="float32",
        batch_sizes=[1],
    )
    assert (report.kind, report.verdict) == ("diagnose", verdict)


def test_the_manual_lists_the_public_names_and_modules():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in losscheck.__all__ if not re.search(rf"`{name}[`(]", page)] == []
    listed = re.findall(r"`(losscheck\.[\w.]+)`", page.partition("## Public modules")[2])
    released = json.loads((ROOT / "fixtures" / "released-names.json").read_text())
    assert released.keys() <= {import_module(name).__name__ for name in listed}


def test_the_manual_lists_every_flag():
    listed = set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "cli.md").read_text()))
    commands = typer.main.get_command(app).commands.values()
    flags = [[*each.opts, *each.secondary_opts] for command in commands for each in command.params]
    assert [names for names in flags if names[0][0] == "-" and listed.isdisjoint(names)] == []
