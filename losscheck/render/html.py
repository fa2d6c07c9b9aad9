"""A report as one page that loads nothing and runs no script."""

import json
from collections.abc import Callable
from itertools import count
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from losscheck.render import outline
from losscheck.report import Chart, Report, answer, patterns, printable
from losscheck.report.problems import problems_of
from losscheck.report.text import one_line

MAX_CHARTS = 40  # each takes about 0.1 s to draw; the worst findings come first and get them


def to_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("losscheck.render", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.jinja")
    return page.render(
        report=report,
        opening_lines=outline.opening(report),
        outline=outline,
        answer=answer,
        patterns=patterns,
        problems_of=problems_of,
        one_line=one_line,
        svg=_chart_drawer(),
        value=_value,
    )


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _chart_drawer() -> Callable[[Chart], Markup | None]:
    numbers = count()

    def draw(chart: Chart) -> Markup | None:
        from losscheck.render.charts import to_svg  # matplotlib is slow to import

        number = next(numbers)
        return Markup(to_svg(chart, str(number))) if number < MAX_CHARTS else None

    return draw
