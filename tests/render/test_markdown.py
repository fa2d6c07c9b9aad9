import pytest
from markdown_it import MarkdownIt

from losscheck.render import to_markdown
from losscheck.report import printable
from tests.render.samples import AWKWARD, failure, full_report, report

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def structure(markdown):
    blocks = GITHUB.parse(markdown)
    inline = [child.type for block in blocks for child in block.children or ()]
    return [block.type for block in blocks], [t for t in inline if t not in ("text", "hardbreak")]


def test_it_holds_what_a_maintainer_needs():
    markdown = to_markdown(full_report())
    assert markdown.startswith("## losscheck: FAIL for my.py:decode\n")
    assert f"```text\n{failure().replay}\n```" in markdown
    assert "| bfloat16 | decode | -0.062 |" in markdown
    assert "- min_p: the subject does not name it" in markdown
    assert "**Versions:** losscheck 0.1.0" in markdown


@pytest.mark.parametrize("text", [AWKWARD, "\n```\n# out of the fence", " ~~a~~ <b>c</b>"])
def test_text_adds_no_markup(text):
    assert structure(to_markdown(full_report(text))) == structure(to_markdown(full_report()))


@pytest.mark.parametrize(
    "note", [AWKWARD, "1. one", "- dash", "---", "[a]: b", "__x__ y_z", "> quote", "a\\", "+"]
)
def test_text_reads_as_it_was_written(note):
    blocks = GITHUB.parse(to_markdown(report(notes=[note], environment={})))
    last = [block for block in blocks if block.type == "inline"][-1]
    shown = "".join(child.content for child in last.children)
    assert shown == printable(note).replace("\n", "\\n")
