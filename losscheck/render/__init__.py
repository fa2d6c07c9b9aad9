"""Reports for people: the terminal, HTML and Markdown."""

from losscheck.render.html import to_html
from losscheck.render.junit import to_junit
from losscheck.render.markdown import to_markdown
from losscheck.render.saved import read_report, to_json
from losscheck.render.terminal import to_terminal

__all__ = ["read_report", "to_html", "to_json", "to_junit", "to_markdown", "to_terminal"]
