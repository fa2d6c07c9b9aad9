"""A server that gives less than it was asked for does not pass."""

import pytest

from losscheck.reference.engine import Parts, serve
from losscheck.reference.engine.api import Api
from tests.serving.test_check_server import check


def verdicts(report):
    return {each.label: each.verdict for each in report.findings if each.verdict != "pass"}


@pytest.mark.parametrize("kept", [0, 3])
def test_an_output_that_stops_for_no_reason_fails(probe, kept):
    class Stopping(Api):
        def choice(self, update, *sent):
            choice = super().choice(update, *sent)
            if update.tokens <= 8:
                return choice
            cut = {name: choice[name][:kept] for name in ("text", "token_ids")}
            return choice | cut | {"finish_reason": "stop", "logprobs": None}

        def reply(self, choices, sequences):
            return {"choices": choices}

    with serve(probe.paths["target"], parts=Parts(api=Stopping)) as url:
        report = check(url, probe, "greedy", max_tokens=10_000)
    assert verdicts(report) == {"greedy[greedy]": "fail"}


def picky(refuses, *, states_context):
    class Picky(Api):
        def page(self, path):
            hidden = path == "/v1/models" and not states_context
            return {"data": [{"id": "m", "owned_by": "vllm"}]} if hidden else super().page(path)

        def parse(self, body):
            if refuses(len(body["prompt"])):
                raise ValueError("that is more than I can hold")
            return super().parse(body)

    return Parts(api=Picky)


@pytest.mark.parametrize(("states_context", "verdict"), [(True, "error"), (False, "pass")])
def test_the_one_longest_prompt_may_be_refused_only_beyond_the_context(
    probe, states_context, verdict
):
    parts = picky(lambda length: length > 300, states_context=states_context)
    with serve(probe.paths["target"], parts=parts) as url:
        report = check(url, probe, "prompt lengths", max_tokens=10_000, max_context=400)
    assert report.verdict == verdict
    assert any("refused context length" in line for line in report.untested) != states_context


def test_a_length_below_one_that_was_answered_is_within_the_context(probe):
    parts = picky(lambda length: length == 256, states_context=False)
    with serve(probe.paths["target"], parts=parts) as url:
        report = check(url, probe, "prompt lengths", max_context=400, concurrency=1)
    assert verdicts(report) == {"distribution[prompt lengths]": "error"}
    assert "a prompt of 256 gets no answer" in report.findings[-1].message
