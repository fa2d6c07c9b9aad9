import json
import math
import runpy
from pathlib import Path

import jsonschema
import pytest

from losscheck.errors import UsageError
from losscheck.render import read_report, saved, to_json
from tests.render.samples import AWKWARD, divergence, failure, full_report, report

SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"


def schema(name):
    return json.loads((SCHEMAS / name).read_text())


def test_the_published_schemas_match_the_models():
    for name, built in runpy.run_path(str(SCHEMAS / "build.py"))["schemas"]().items():
        jsonschema.Draft202012Validator.check_schema(built)
        assert schema(name) == built, "run `python docs/schemas/build.py`"


def test_a_report_fits_its_schema_and_a_broken_one_does_not():
    endless = divergence().model_copy(update={"margin": math.inf})
    text = to_json(full_report().model_copy(update={"divergences": [endless]}))
    body = json.loads(text, parse_constant=pytest.fail)
    jsonschema.validate(body, schema("report-v1.json"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(body | {"verdict": "fine"}, schema("report-v1.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_reads_back_however_it_was_saved(tmp_path, encoding):
    original = full_report(AWKWARD)
    text = json.dumps(original.to_dict() | {"added_later": 1}, ensure_ascii=False, indent=1)
    (tmp_path / "r.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_report(tmp_path / "r.json") == original


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"schema_version": 2}, "schema_version 2, and this release of losscheck reads up to 1"),
        ({"verdict": "pass"}, "gives the verdict 'pass', but its findings give 'fail'"),
        ({"findings": [{"check": "support"}]}, "findings.0.verdict: Field required"),
    ],
)
def test_a_report_that_cannot_be_trusted_is_refused(tmp_path, change, cause):
    (tmp_path / "r.json").write_text(json.dumps(report(failure()).to_dict() | change))
    with pytest.raises(UsageError, match=cause):
        read_report(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a JSON report"),
        (b'{"schema_version": 1, "find', "is not a JSON report"),
        (b"\x89PNG\r\n", "is not a JSON report"),
        (b"[" * 9000, "is not a JSON report"),
        (b'{"token_ids": [1]}', "it has no schema_version"),
        (b" " * 10_001, "over the limit"),
    ],
    ids=["empty", "cut", "binary", "deep", "transcript", "large"],
)
def test_another_kind_of_file_is_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(saved, "MAX_BYTES", 10_000)
    (tmp_path / "r.json").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_report(tmp_path / "r.json")
