"""An audit passes only for what it judged, and says how far that reached."""

import json
import random
from dataclasses import dataclass, field

import pytest

from losscheck import Generation, audit
from losscheck.subjects.source import Capabilities
from tests.audit.test_files import lines
from tests.audit.test_servers import labels, run, said
from tests.subjects.stand_in import StandIn, skip_pauses
from tests.subjects.toy_language import pair

FAILED = {"failure": "HTTP 500", "settings": {"temperature": 1}}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    skip_pauses(monkeypatch)


def of_file(tmp_path, rows):
    path = tmp_path / "saved.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return audit(path, model=pair(), dtype="float32")


def test_failed_requests_in_a_file_are_counted_and_forbid_a_pass(tmp_path):
    greedy = lines(0, 12, temperature=0)
    assert of_file(tmp_path, greedy).verdict == "pass"
    report = of_file(tmp_path, greedy + [FAILED] * 500)
    assert report.verdict == "inconclusive"
    assert "0 of 500" in said(report) and "HTTP 500" in said(report)


def test_one_greedy_output_is_too_little_however_often_it_is_repeated(tmp_path):
    report = of_file(tmp_path, lines(0, 1, temperature=0) * 50)
    assert report.verdict == "inconclusive"
    assert "A pass needs 135 tokens" in said(report)


class Picky(StandIn):
    """It answers the short trial requests, and 500 to the longer ones that `fails` picks."""

    def post(self, path, body):
        if body.get("max_tokens", 0) > 20 and self.fails(body):
            return 500, {"error": {"message": "device-side assert"}}
        return super().post(path, body)


@pytest.mark.parametrize(
    ("fails", "label"),
    [
        (lambda body: body["temperature"] == 0, "greedy[greedy outputs]"),
        (lambda body: body["top_p"] < 1, "distribution[outputs with top_p]"),
    ],
)
def test_a_server_that_fails_one_kind_of_request_gets_an_error(fails, label):
    stand_in = Picky()
    stand_in.fails = fails
    report = run(stand_in, max_tokens=600, stress=True)
    assert report.verdict == "error"
    assert any("already fails light requests" in line for line in report.untested)
    assert label in labels(report, "error")
    assert "device-side assert" in said(report)


class HotWithoutASeed(StandIn):
    def decode(self, prompt, asked):
        hot = asked.get("seed") is None and asked.get("temperature") == 1
        return super().decode(prompt, asked | {"temperature": 2} if hot else asked)


@pytest.mark.parametrize("model", [pair(), None], ids=["model", "own logprobs"])
def test_requests_with_no_seed_are_judged_by_themselves(model):
    stand_in = HotWithoutASeed()
    failed = labels(run(stand_in, model=model), "fail")
    assert failed & {"distribution[no seed]", "support[no seed]"}
    rounds = [body for _, body in stand_in.requests if body["max_tokens"] == 48]
    unseeded = rounds[next(i for i, body in enumerate(rounds) if "seed" not in body) :]
    assert len(unseeded) > 4 and all(
        body["temperature"] and "seed" not in body for body in unseeded
    )


@dataclass
class Lossy:
    """An honest source whose replies are failed or emptied where `spoils` says so."""

    spoils: object
    name: str = "lossy"
    capabilities: Capabilities = field(default_factory=lambda: Capabilities(local=True))

    def generate(self, requests, concurrency=None):
        for request in requests:
            asked = request.settings.to_dict() | {"seed": request.seed}
            asked |= {"max_tokens": request.max_new_tokens}
            tokens, _, reason = StandIn().decode(request.prompt_token_ids, asked)
            stated = request.settings.active() | {"temperature": request.settings.temperature}
            stated |= {"max_new_tokens": request.max_new_tokens, "seed": request.seed}
            spoilt = {"failed": {"failure": "lost"}, "empty": {"token_ids": []}}
            reply = spoilt.get(self.spoils(request), {"token_ids": tokens, "finish_reason": reason})
            yield Generation(prompt_token_ids=request.prompt_token_ids, settings=stated, **reply)

    def speculation_ran(self):
        return None

    def close(self):
        pass


def audited(spoils, **options):
    return audit(Lossy(spoils), model=pair(), dtype="float32", **options)


def test_a_pass_states_how_far_it_reached():
    report = audited(lambda request: None)
    assert report.verdict == "pass"
    assert {name for each in report.coverage for name in each.settings} == {
        "temperature",
        "top_k",
        "top_p",
    }
    assert max(each.longest_output for each in report.coverage) <= 48
    assert all(each.sent == each.answered == each.judged > 0 for each in report.coverage)


@pytest.mark.parametrize("seed", range(6))
def test_losing_a_part_of_the_run_never_improves_the_verdict(seed):
    """A whole kind of request is lost, or half of them all. The rest would pass by themselves."""
    rng = random.Random(seed)
    how = rng.choice(["failed", "empty"])
    part = [
        lambda request: request.settings.greedy,
        lambda request: request.settings.top_k > 0,
        lambda request: request.seed % 2 == 0,
    ][seed % 3]
    report = audited(lambda request: how if part(request) else None, max_tokens=3000)
    assert report.verdict in ("error", "inconclusive"), report
    assert any(each.judged < each.sent for each in report.coverage)
