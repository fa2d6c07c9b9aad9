"""Reports for people: the terminal, HTML and Markdown."""

from losscheck.render.saved import to_json
from losscheck.render.terminal import to_terminal

__all__ = ["to_json", "to_terminal"]
