"""Tables and charts as data. A check fills them in; a renderer draws them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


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
