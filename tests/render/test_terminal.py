import io

import pytest

from losscheck.render import to_terminal
from losscheck.report import Table
from tests.render.samples import AWKWARD, failure, full_report, report, success


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_verbose_holds_every_finding_table_and_note():
    whole = full_report().model_copy(update={"findings": [*map(failure, "abcdefgh"), success()]})
    text = to_terminal(whole, verbose=True)
    assert text.splitlines()[:5] == to_terminal(whole).splitlines()[:5]
    assert all(each.message in text for each in whole.findings)
    assert all(each.replay in text for each in whole.findings[:-1])
    assert all(item in text for item in [*whole.notes, *whole.untested])
    assert "and[ short] waves" in text and "bfloat16   decode    -0.062" in text


def test_a_sentence_that_many_passes_share_stands_once():
    text = to_terminal(report(*map(success, "abc")), verbose=True)
    assert "[a] [b] [c] Total variation is below 0.01." in text


def test_a_long_table_says_what_it_leaves_out():
    table = Table(title="Tokens", columns=["n"], rows=[[str(n)] for n in range(100)])
    text = to_terminal(report(failure().model_copy(update={"tables": [table]})), verbose=True)
    assert "and 60 more rows" in text


@pytest.mark.parametrize("verbose", [False, True])
def test_text_stays_text(verbose):
    text = to_terminal(full_report(AWKWARD), verbose=verbose)
    assert all(char == "\n" or char.isprintable() for char in text)
    assert "[bold red]rich[/] [/oops] \\x1b[2J" in text
    assert ":smile:" in text
    assert "\nPASS  forged" not in text


def test_a_narrow_terminal_gets_colour_and_an_unbroken_replay_command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    text = to_terminal(report(failure()), Terminal())
    assert "\x1b[1;31mFAIL" in text
    assert failure().replay in text
