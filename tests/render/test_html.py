import math
import re
from xml.etree import ElementTree

import pytest

from losscheck.render import html, to_html
from losscheck.render.charts import to_svg
from losscheck.report import Chart, Series
from tests.render.samples import charts, failure, full_report, report

STYLES = ("line", "points", "bars", "band", "limit")


def test_the_same_report_gives_the_same_page_with_no_id_used_twice():
    page = to_html(full_report())
    assert page == to_html(full_report())
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]*)', page)) <= set(ids)


def test_folded_failures_keep_their_replay_commands():
    page = to_html(report(*(failure(f"s{n}").model_copy(update={"charts": []}) for n in range(9))))
    assert "8 more like that" in page
    assert page.count("losscheck check my.py:decode") == 9


def test_the_header_holds_the_answer():
    header = re.search("<header.*</header>", to_html(report(failure())), re.DOTALL)[0]
    assert re.findall("<dt>(.*?)</dt>", header) == [
        *("Wrong", "Likely cause", "Trigger", "Next", "Replay")
    ]
    assert failure().cause in header


def test_a_chart_past_the_limit_is_named_and_not_drawn(monkeypatch):
    monkeypatch.setattr(html, "MAX_CHARTS", 1)
    page = to_html(report(failure()))
    assert page.count("<svg") == 1
    assert "TV against sample size: not drawn" in page


def test_a_report_without_findings_says_so():
    page = to_html(report())
    assert "INCONCLUSIVE" in page
    assert "nothing was checked" in page


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([], []),
        ([0.0], [0.0]),
        ([0.0, 1.0, 2.0], [math.nan, math.inf, -3.0]),
        ([1.0, math.inf], [1e-300, 1e300]),
        ([1.0, 2.0, 3.0], [1.0]),
        ([f"label {n}" for n in range(40)], [1.0] * 41),
    ],
)
def test_awkward_data_is_still_drawn(x, y, log):
    series = [Series(name=f"_{style}", y=y, style=style) for style in STYLES]
    chart = Chart(title="", x_label="$x", y_label="$y$", x=x, series=series, log_x=log, log_y=log)
    words = set(ElementTree.fromstring(to_svg(chart, "0")).itertext())
    assert {"$x", "$y$", "_line", "_bars"} <= words


def test_bars_are_as_tall_as_their_values():
    chart = charts()[0]
    bars = re.findall(r'<path d="([^"]*)" clip-path="[^"]*" style="fill: #', to_svg(chart, "0"))
    heights = [float(bar.split()[2]) - float(bar.split()[8]) for bar in bars]
    values = [value for series in chart.series for value in series.y]
    assert [height / heights[0] * values[0] for height in heights] == pytest.approx(values, 1e-4)
