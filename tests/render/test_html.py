import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from losscheck import check_sampler
from losscheck.reference import sample
from losscheck.render import html, to_html
from losscheck.render.charts import to_svg
from losscheck.report import Chart, Finding, Series
from losscheck.report.exhibits import against_the_target
from tests.render.samples import charts, failure, full_report, report, success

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


def test_the_header_of_a_pass_names_its_warning_and_what_it_left_out():
    warning = Finding(check="seeding", verdict="warning", message="The seed is ignored.")
    page = to_html(report(success(), warning, untested=["min_p"]))
    header = re.search("<header.*</header>", page, re.DOTALL)[0]
    assert "warning in seeding" in header and "min_p" in header


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_a_real_pass_is_drawn_against_the_target(method):
    passed = check_sampler(lambda logits: sample(logits), only="distribution[plain]", method=method)
    against, *convergence = passed.findings[0].charts
    target, observed = (series.y for series in against.series)
    assert (sum(target), observed) == (pytest.approx(1), pytest.approx(target, abs=0.03))
    assert [chart.x_label for chart in convergence] == ["samples"] * (method == "sample")
    assert to_html(passed).count("<svg") == 1 + len(convergence)


def test_of_many_cells_the_one_that_is_off_is_drawn():
    target = np.linspace(2, 1, 1000) / 1500
    chart = against_the_target("", "id", target, target + 0.01 * (np.arange(1000) == 900))
    assert {"0", "900"} <= set(chart.x) and len(chart.x) <= 20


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
