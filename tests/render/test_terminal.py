import io

from losscheck.render import to_terminal
from losscheck.report import Table
from tests.render.samples import AWKWARD, divergence, failure, full_report, report, success


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_verdict_comes_first_then_failures_then_passes():
    lines = to_terminal(report(success(), failure())).splitlines()
    assert lines[0] == "FAIL  my.py:decode  (decoder: 1 fail, 1 pass)"
    assert lines[2:6] == [
        "FAIL  distribution[plain]",
        "  In plain, token 1 has probability 0.312; the target gives 0.204.",
        "  Fits: after a rejection the token is drawn from p",
        "  Replay: losscheck check my.py:decode --only 'distribution[plain]' --seed 0",
    ]
    assert lines[7] == "PASS  distribution"


def test_passes_are_summarised_by_their_weakest_bound():
    text = to_terminal(report(*map(success, "abcd", [0.01, 0.04, 0.02, 0.02])))
    assert "4 pass. The weakest bound: [b] Total variation is below 0.04." in text
    assert "0.02" not in text


def test_similar_failures_are_folded_but_another_cause_is_not():
    other = failure("odd").model_copy(update={"cause": "a stale cache"})
    text = to_terminal(report(*(failure(f"s{n}") for n in range(40)), other))
    assert text.count("Replay:") == 3
    assert "38 more like that: distribution[s2], distribution[s3]" in text
    assert "Fits: a stale cache" in text


def test_a_fault_is_not_hidden_behind_harmless_divergences():
    harmless = [divergence(prompt_index=n) for n in range(20)]
    fault = divergence(cause="fault", prompt_index=20)
    text = to_terminal(report(failure(), divergences=[*harmless, fault]))
    assert text.splitlines()[2].startswith("FAULT  prompt 20 diverges at token 7")
    assert "and[ short] waves" in text
    assert "bfloat16   decode    -0.062" in text


def test_a_long_table_says_what_it_leaves_out():
    table = Table(title="Tokens", columns=["n"], rows=[[str(n)] for n in range(100)])
    text = to_terminal(report(failure().model_copy(update={"tables": [table]})))
    assert "and 84 more rows" in text


def test_text_stays_text():
    text = to_terminal(full_report(AWKWARD))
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
