"""Verdicts and findings, as data and as plain text. Imports no torch."""

from losscheck.report.coverage import (
    Coverage,
    describe_reach,
    shortfalls,
    verdict_of,
    with_shortfalls,
)
from losscheck.report.data import SCHEMA_VERSION, Report, environment
from losscheck.report.divergence import Divergence, Side
from losscheck.report.exhibits import Chart, Series, Table
from losscheck.report.findings import CHECK_NAMES, EXIT_CODES, Finding, Verdict, Witness, worst
from losscheck.report.text import printable

__all__ = [
    "CHECK_NAMES",
    "EXIT_CODES",
    "SCHEMA_VERSION",
    "Chart",
    "Coverage",
    "Divergence",
    "Finding",
    "Report",
    "Series",
    "Side",
    "Table",
    "Verdict",
    "Witness",
    "describe_reach",
    "environment",
    "printable",
    "shortfalls",
    "verdict_of",
    "with_shortfalls",
    "worst",
]
