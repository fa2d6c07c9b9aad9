"""Recordings that the release made of the toy can be resumed, judged and sent again."""

from pathlib import Path

import pytest

import losscheck
from losscheck.subjects.waves import load_waves
from losscheck.transcript import read_transcript
from tests.subjects.stand_in import StandIn, serving
from tests.subjects.toy_language import pair

SAVED = Path(__file__).parents[2] / "fixtures" / "formats"
WITH_MODEL = {"max_tokens": 130, "max_new_tokens": 6}


def released(name):
    return SAVED / f"transcript-v1-recorded-{name}.jsonl"


@pytest.fixture
def url(monkeypatch):
    """A request's key holds the server's name, and the stand-in's port differs each time."""
    monkeypatch.setattr("losscheck.subjects.http.public_url", lambda _: "http://127.0.0.1:8000")
    with serving(StandIn()) as url:
        yield url


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("reference", WITH_MODEL),
        ("server", WITH_MODEL),
        ("server-alone", {"max_tokens": 24, "max_new_tokens": 3, "model": None}),
    ],
)
def test_an_audit_resumes_and_draws_the_rest(name, keywords, url, tmp_path):
    *kept, _ = released(name).read_text().splitlines(keepends=True)
    (path := tmp_path / "run.jsonl").write_text("".join(kept))
    source = url if name.startswith("server") else name
    keywords = {"model": pair(), "dtype": "float32"} | keywords
    report = losscheck.audit(source, record=path, resume=True, **keywords)
    assert report.verdict == "inconclusive", report
    assert any(note.startswith(f"{len(kept)} generations are old") for note in report.notes)
    assert path.read_text().startswith("".join(kept))


def test_a_diagnosis_resumes(tmp_path):
    (path := tmp_path / "run.jsonl").write_bytes(saved := released("diagnose").read_bytes())
    report = losscheck.diagnose(
        model=pair(),
        prompts=["the cat", "a dog"],
        max_new_tokens=6,
        save_candidate=path,
        resume=True,
    )
    assert (report.verdict, path.read_bytes()) == ("pass", saved)


def test_the_requests_of_a_recording_are_sent_again(url, tmp_path):
    saved, path = released("server"), tmp_path / "again.jsonl"
    report = losscheck.audit(url, model=pair(), dtype="float32", resend=saved, record=path)
    assert report.verdict == "inconclusive", report
    first, again = ([line.token_ids for line in read_transcript(file)] for file in (saved, path))
    assert first == again
    assert {each.top_logprobs for each in load_waves(saved)[0].requests} == {5, None}
