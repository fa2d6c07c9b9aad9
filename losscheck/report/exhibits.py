"""Tables and charts as data. A check fills them in; a renderer draws them."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

_CELLS = 20  # pairs of bars that one chart has room for


class Record(BaseModel):
    """The base of everything in a report: frozen, and saved as strict JSON."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Table(Record):
    title: str
    columns: list[str]
    rows: list[list[str]]


class Series(Record):
    name: str
    y: list[float]
    # A "band" is shaded from 0 to y, and a "limit" is a dashed line.
    style: Literal["line", "points", "bars", "band", "limit"] = "line"


class Chart(Record):
    """Series over one x axis, which holds numbers or labels."""

    title: str
    x_label: str
    y_label: str
    x: list[float] | list[str]
    series: list[Series]
    log_x: bool = False
    log_y: bool = False


def against_the_target(
    title: str,
    axis: str,
    expected: ArrayLike,
    observed: ArrayLike,
    label: Callable[[int], str] = str,
) -> Chart:
    """Two distributions side by side. Of many cells, the likeliest and those furthest off."""
    p, seen = np.asarray(expected, dtype=float), np.asarray(observed, dtype=float)
    cells = np.arange(len(p))
    if len(p) > _CELLS:
        likeliest, furthest = (np.argsort(-each)[: _CELLS // 2] for each in (p, abs(seen - p)))
        cells = np.union1d(likeliest, furthest)
        axis = f"{axis} ({len(cells)} of {len(p):,}: the likeliest, and those furthest off)"
    return Chart(
        title=title,
        x_label=axis,
        y_label="probability",
        x=[label(int(cell)) for cell in cells],
        series=[
            Series(name=name, y=values[cells].tolist(), style="bars")
            for name, values in (("target", p), ("observed", seen))
        ],
    )
