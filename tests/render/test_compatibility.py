"""Files that real runs saved, in each published version. They must always be read as they were."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from losscheck import render
from losscheck.report import SCHEMA_VERSION
from losscheck.transcript import FORMAT_VERSION, read_transcript

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "fixtures" / "formats"


def schema_of(path):
    name = re.match(r"\w+-v\d+", path.name)[0]
    return json.loads((ROOT / "docs" / "schemas" / f"{name}.json").read_text())


def keeps(now, saved):
    """Whether `now` holds all that was saved. It may hold more."""
    if isinstance(saved, dict):
        return all(key in now and keeps(now[key], value) for key, value in saved.items())
    if isinstance(saved, list):
        return len(now) == len(saved) and all(map(keeps, now, saved))
    return now == saved


@pytest.mark.parametrize(
    ("name", "latest"), [("report", SCHEMA_VERSION), ("transcript", FORMAT_VERSION)]
)
def test_every_version_has_a_saved_file(name, latest):
    assert all(any(SAVED.glob(f"{name}-v{version}*")) for version in range(1, latest + 1))


@pytest.mark.parametrize("path", sorted(SAVED.glob("report-*")), ids=lambda path: path.name)
def test_a_saved_report_is_read_whole_and_rendered(path):
    saved, report = json.loads(path.read_text()), render.read_report(path)
    jsonschema.validate(saved, schema_of(path))
    assert keeps(report.to_dict(), saved)
    verdict = saved["verdict"].upper()
    assert render.to_terminal(report).startswith(verdict)
    assert render.to_markdown(report).startswith(f"## losscheck: {verdict}")
    assert f"<title>{verdict}" in render.to_html(report)


@pytest.mark.parametrize("path", sorted(SAVED.glob("transcript-*")), ids=lambda path: path.name)
def test_a_saved_transcript_is_read_whole(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    validator = jsonschema.Draft202012Validator(schema_of(path))
    for saved, generation in zip(lines, read_transcript(path), strict=True):
        validator.validate(saved)
        assert keeps(generation.model_dump(mode="json"), saved)
