"""A report as a JSON file."""

import json

from losscheck.report import Report


def to_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2) + "\n"
