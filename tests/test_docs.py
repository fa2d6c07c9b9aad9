"""The manual's examples run, its links lead somewhere, and its command lines parse."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from losscheck.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMAND = re.compile(
    r"(?:^\s*(?:\$ |- run: |run: |Replay: )?)(?:\S*/)?losscheck ([a-z-]+(?: .*)?)$"
)

# The front page's example checks a whole decoder, which takes a minute.
ONE_SCENARIO = """
import functools, pytest

@pytest.fixture
def losscheck_check(losscheck_check):
    return functools.partial(losscheck_check, only="distribution[plain]")
"""


def tokens_of(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_of(page):
    return "\n\n".join(token.content for token in tokens_of(page) if token.info == "python")


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in tokens_of(page):
        link = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if link.scheme or not (link.path or link.fragment):
            continue
        target = page.parent / unquote(link.path) if link.path else page
        to_heading = link.fragment and target.suffix == ".md"
        if not target.exists() or (to_heading and link.fragment not in anchors_of(target)):
            yield link.geturl()


def command_lines(page):
    for token in tokens_of(page):
        if token.type in ("code_inline", "code_block", "fence"):
            lines = token.content.replace("\\\n", " ").splitlines()
            yield from (match[1] for match in map(COMMAND.match, lines) if match)


def parses(line):
    """Whether the command and its flags exist. Values may be placeholders, so none is checked."""
    words = shlex.split(re.sub(r"\[(--[^\]]*)\]", r"\1", line), comments=True)
    name, *words = takewhile(lambda word: not re.match(r"[|&;]|2?>", word), words)
    command = typer.main.get_command(app).commands.get(name)
    if command is None:
        return name in ("--help", "--version")
    try:
        _, extra, _ = command.make_parser(typer.Context(command)).parse_args(words)
    except Exception:  # the parser's own errors, whose home differs between releases of typer
        return False
    return set(extra) <= {"..."}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each([page for page in PAGES if code_of(page)])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    code, file = code_of(page), tmp_path / "test_example.py"
    file.write_text(code, encoding="utf-8")
    if re.search(r"^def test_", code, re.MULTILINE):
        (tmp_path / "conftest.py").write_text(ONE_SCENARIO if page.name == "README.md" else "")
        command = [sys.executable, "-m", "pytest", file, "--rootdir", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    else:
        monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
        exec(compile(code, file, "exec"), vars(module))


# The other pages of jobs quote a real engine or a downloaded model.
@each([ROOT / "docs" / "my-decoder.md", ROOT / "docs" / "my-rollouts.md"])
def test_the_quoted_output_is_what_the_commands_print(page, tmp_path):
    (session,) = (token.content for token in tokens_of(page) if token.info == "console")
    commands = re.findall(r"^\$ (.*)\n", session, re.MULTILINE)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    done = subprocess.run(" && ".join(commands), shell=True, capture_output=True, **options)
    for quoted in session.partition(commands[-1])[2].split("  ...\n"):
        assert " ".join(quoted.split()) in " ".join(done.stdout.split()), done.stderr


@each(PAGES)
def test_the_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@each(PAGES)
def test_the_command_lines_parse(page):
    assert [line for line in command_lines(page) if not parses(line)] == []


def test_mistakes_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A title\n\n[a](#a-title) [b](#other) [c](gone.md) `losscheck chek`\n\n"
        "    losscheck check a.py:f --seed N | jq .\n"
        "    $ losscheck check a.py:f \\\n      --sed 1\n"
        "    losscheck report a b\n"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    assert [parses(line) for line in command_lines(page)] == [False, True, False, False]
