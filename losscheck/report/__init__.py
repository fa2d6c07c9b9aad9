"""Verdicts and findings, as data and as plain text. Imports no torch."""

from losscheck.report.data import (
    CHECK_NAMES,
    EXIT_CODES,
    SCHEMA_VERSION,
    Finding,
    Report,
    Verdict,
    Witness,
    environment,
    worst,
)
from losscheck.report.divergence import Divergence, Side
from losscheck.report.exhibits import Chart, Series, Table
from losscheck.report.text import printable

__all__ = [
    "CHECK_NAMES",
    "EXIT_CODES",
    "SCHEMA_VERSION",
    "Chart",
    "Divergence",
    "Finding",
    "Report",
    "Series",
    "Side",
    "Table",
    "Verdict",
    "Witness",
    "environment",
    "printable",
    "worst",
]
