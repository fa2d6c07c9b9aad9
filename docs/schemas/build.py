"""Rebuild the JSON schemas from the models: `python docs/schemas/build.py`."""

import json
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema

from losscheck.report import SCHEMA_VERSION, Report
from losscheck.transcript import Generation


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False

    def generate(self, schema, mode="validation"):
        return {"$schema": self.schema_dialect} | super().generate(schema, mode)


class _WithSpelledInfinities(_Plain):
    """A report is strict JSON, which has no such numbers."""

    def float_schema(self, schema):
        return {"anyOf": [{"type": "number"}, {"enum": ["Infinity", "-Infinity", "NaN"]}]}


def schemas():
    """The schemas by file name."""
    report = Report.model_json_schema(mode="serialization", schema_generator=_WithSpelledInfinities)
    report["required"] = ["schema_version", *report["required"], "environment"]
    return {
        f"report-v{SCHEMA_VERSION}.json": report,
        "transcript-v1.json": Generation.model_json_schema(schema_generator=_Plain),
    }


if __name__ == "__main__":
    for name, schema in schemas().items():
        Path(__file__).with_name(name).write_text(json.dumps(schema, indent=2) + "\n")
