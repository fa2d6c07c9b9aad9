"""The released manual's examples run on today's code."""

import json
import sys
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import typer

from losscheck import audit
from losscheck.cli.main import app
from losscheck.transcript import read_transcript
from tests.subjects.toy_language import pair, tokenizer
from tests.test_docs import ONE_SCENARIO, ROOT, command_lines, parses, tokens_of

EXAMPLES = ROOT / "fixtures" / "released-examples.md"
ROLLOUTS = ROOT / "fixtures" / "formats" / "transcript-v1-recorded-reference.jsonl"


def code_of(language):
    """For each page, its blocks in `language`, joined."""
    tokens, pages, page = tokens_of(EXAMPLES), {}, None
    for before, token in pairwise(tokens):
        page = token.content if before.type == "heading_open" else page
        if token.info == language:
            pages[page] = f"{pages.get(page, '')}\n\n{token.content}"
    return pages


def execute(code, monkeypatch, **names):
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    vars(module).update(names)
    exec(compile(code, "example.py", "exec"), vars(module))


RUNNABLE, SKETCHED = code_of("python"), code_of("py")
TESTS = [page for page, code in RUNNABLE.items() if "\ndef test_" in code]


@pytest.mark.parametrize("page", [page for page in RUNNABLE if page not in TESTS])
def test_a_program_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    execute(RUNNABLE[page], monkeypatch)


def test_the_test_files_run(pytester):
    files = {f"{page}/test_{page}": RUNNABLE[page] for page in TESTS}
    pytester.makepyfile(**files, **{"README/conftest": ONE_SCENARIO})
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=9, xfailed=2)


def test_the_audits_from_python_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rollouts.jsonl").write_bytes(ROLLOUTS.read_bytes())
    code = SKETCHED["audit"].partition("losscheck.audit(vllm")[0]  # engines/ tries a real LLM
    code = code.replace("losscheck.audit(", "check(")

    def check(source, **keywords):
        reports.append(audit(source, **keywords, max_tokens=60))

    reports, model = [], pair().precise
    execute(code, monkeypatch, NAME=pair(), my_quantised_model=model, check=check)
    assert [report.verdict for report in reports] == ["inconclusive"] * 2


def test_the_check_of_a_log_likelihood_runs(monkeypatch):
    model, encode = pair().precise, tokenizer().encode

    @torch.no_grad()
    def score(context, continuation):
        first, ids = len(encode(context) or [0]), (encode(context) or [0]) + encode(continuation)
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(rows[at - 1, ids[at]].item() for at in range(first, len(ids)))

    names = {"model": model, "tokenizer": tokenizer(), "my_harness": SimpleNamespace(score=score)}
    execute("import losscheck" + SKETCHED["logprobs"], monkeypatch, **names)


def test_the_line_of_a_transcript_is_read(tmp_path):
    (path := tmp_path / "line.jsonl").write_text(text := code_of("json")["transcripts"])
    (line,) = read_transcript(path)
    assert line.model_dump(exclude_defaults=True) == json.loads(text)


def test_the_command_lines_parse():
    lines = list(command_lines(EXAMPLES))
    assert len(lines) == 35
    assert [line for line in lines if not parses(line)] == []


def test_every_flag_is_still_there():
    commands = typer.main.get_command(app).commands
    for name, flags in json.loads((ROOT / "fixtures/released-flags.json").read_text()).items():
        assert set(flags.split()) <= {flag for each in commands[name].params for flag in each.opts}
