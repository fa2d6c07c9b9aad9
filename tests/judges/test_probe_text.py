"""A probe's text against its ids."""

import pytest

from losscheck.judges.probe_text import judge_text
from losscheck.probes.tokens import EOS, EOS_ID
from losscheck.report import Report
from losscheck.transcript import Generation

ABC = list(b"abc")


def reply(ids, text, **settings):
    return Generation(prompt_token_ids=[97], token_ids=ids, text=text, settings=settings)


@pytest.mark.parametrize(
    "line",
    [
        reply(ABC, "abc"),
        reply(ABC, " abc"),
        reply(ABC, None),
        reply([*ABC, EOS_ID], "abc"),
        reply([*ABC, EOS_ID], f"abc{EOS}"),
        reply(ABC, "ab", eos_token_ids=[ord("c")]),
        reply(ABC, "abc", eos_token_ids=[ord("c")]),
        reply(ABC, "a", stop=["bc"]),
        reply(ABC[:1], "abc", stop=["bc"]),
        reply([*ABC, 200], "abc\ufffd"),
    ],
)
def test_what_honest_engines_do_passes(line):
    assert judge_text([line]) == []


@pytest.mark.parametrize(
    "line",
    [
        reply(ABC, ""),
        reply(ABC, "ab"),
        reply(ABC, "bc"),
        reply(ABC, "aabc"),
        reply(ABC, "a b c"),
        reply(ABC, "\ufffd" * 3),
        reply([*ABC, EOS_ID], "abc\ufffd"),
        reply(ABC, "ab", eos_token_ids=[ord("d")]),
        reply(ABC, "b", stop=["c"]),
    ],
)
def test_another_text_fails(line):
    (finding,) = judge_text([reply(ABC, "abc"), line])
    assert finding.verdict == "fail" and finding.message.startswith("In 1 of 2 replies")


def test_the_report_blames_the_text_and_not_the_stops():
    findings = judge_text([reply(ABC, "ab")])
    shown = str(Report(kind="server", subject="engine", findings=findings))
    assert "Wrong: The text of a reply is not what its tokens spell." in shown
    assert "Next: Look at how tokens are turned into text" in shown
    assert "token 2, one has the text 'ab' and the ids of 'abc'" in " ".join(shown.split())
