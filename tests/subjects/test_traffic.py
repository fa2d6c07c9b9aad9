"""What a server can be asked beyond one plain request."""

import threading
from dataclasses import replace
from itertools import count

import pytest

from losscheck import audit
from losscheck.errors import SubjectError
from losscheck.grammars import Choice
from losscheck.settings import Settings
from losscheck.subjects.server import Server, ServerOptions
from losscheck.subjects.source import Counts
from losscheck.subjects.traffic import in_order
from losscheck.transcript import write_transcript
from tests.subjects.stand_in import OWNERS, StandIn, serving
from tests.subjects.test_server import generate, outputs, requests
from tests.subjects.text_servers import MlxLm, Ollama
from tests.subjects.toy_language import EOS, pair


def changed(count=1, **changes):
    return [replace(request, **changes) for request in requests(count)]


@pytest.mark.parametrize(
    "stand_in", [*map(StandIn, OWNERS), StandIn(routes=("/v1/chat/completions",)), Ollama()]
)
def test_a_stream_gives_the_generation_of_a_whole_reply(stand_in):
    assert generate(stand_in, changed(3, stream=True)) == generate(stand_in, requests(3))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["vllm", "llama.cpp"])
def test_n_gives_that_many_generations_each_with_its_seed(dialect, stream):
    several = generate(StandIn(dialect), changed(n=3, stream=stream))
    assert outputs(several) == outputs(generate(StandIn(dialect), requests(3)))
    assert [each.settings["seed"] for each in several] == [0, 1, 2]


def test_outputs_that_are_missing_from_a_reply_are_failures():
    lines = generate(StandIn(forced={"n": 2}), changed(n=3))
    assert [(bool(each.failure), each.refused) for each in lines[1:]] == [
        (False, None),
        (True, None),
    ]


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ("", "before its last chunk"),
        ('data: {"error": "oom"}\n', "oom"),
        ("data: {]\n", "not JSON"),
    ],
)
def test_a_stream_that_breaks_off_is_no_output(tail, message):
    class Breaking(StandIn):
        def post(self, path, body):
            status, reply = super().post(path, body)
            return status, "\n\n".join(
                [*reply.split("\n\n")[:2], tail]
            ) if "stream" in body else reply

    (line,) = generate(Breaking(), changed(stream=True), keep_failures=True)
    assert message in line.failure
    assert (line.token_ids, line.refused) == (None, None)


def test_a_cancelled_request_hangs_up_at_its_first_tokens():
    class Endless(StandIn):
        def post(self, path, body):
            status, reply = super().post(path, body)
            if not body.get("stream"):
                return status, reply
            # To read on would end in an error, since the rest never comes.
            return status, "\n\n".join([*reply.split("\n\n")[:2], ""]), {"Content-Length": 10**6}

    (line,), (whole,) = generate(Endless(), changed(cancel=True)), generate(StandIn(), requests(1))
    assert (line.finish_reason, line.token_ids) == ("cancelled", whole.token_ids[:1])


@pytest.mark.parametrize(
    ("stand_in", "changes", "field"),
    [
        (StandIn(refuses=("logit_bias",)), {"settings": Settings({3: 1}, top_k=2)}, "logit_bias"),
        (StandIn(refuses=("min_p",)), {"settings": Settings(min_p=0.1)}, "min_p"),
        (StandIn(refuses=("n",)), {"n": 2}, "n"),
        (StandIn(ignores=("n",)), {"n": 2}, "n"),
        (StandIn(ignores=("stream",)), {"stream": True}, "stream"),
        (StandIn(context=8), {"prompt_token_ids": [3] * 8}, "context length"),
        (StandIn("llama.cpp"), {"settings": Settings(min_new_tokens=2)}, "min_new_tokens"),
        (StandIn("llama.cpp"), {"settings": Settings(eos_token_ids=[5])}, "eos_token_ids"),
        (StandIn("generic"), {"settings": Settings(eos_token_ids=[5])}, "eos_token_ids"),
        (StandIn("generic"), {"settings": Settings(grammar=Choice(["a"], [EOS]))}, "grammar"),
        (
            StandIn("llama.cpp", refuses=("repeat_last_n",)),
            {"settings": Settings(presence_penalty=1)},
            "presence_penalty",
        ),
        (Ollama(), {"settings": Settings({3: 1})}, "logit_bias"),
        (MlxLm(), {"n": 2}, "n"),
    ],
)
def test_a_refusal_names_its_field_and_the_rest_go_on(stand_in, changes, field):
    asked = [*requests(1), *changed(8, **changes), *requests(1)]
    first, *refused, last = generate(stand_in, asked, keep_failures=True)
    assert [each.refused for each in refused] == [field] * 8 * changes.get("n", 1)
    assert all(each.failure for each in refused)
    assert first.token_ids and last.token_ids


def test_a_400_that_names_nothing_is_a_failure_and_no_refusal():
    stand_in = StandIn(trouble=lambda number, tokens: (400, {}) if number > 1 else None)
    (line,) = generate(stand_in, changed(settings=Settings(top_k=3)), keep_failures=True)
    assert (bool(line.failure), line.refused) == (True, None)
    with pytest.raises(SubjectError, match="HTTP 400"):
        generate(stand_in, keep_failures=True)


def test_an_omitted_setting_is_expected_but_not_sent():
    stand_in = StandIn("llama.cpp")
    (line,) = generate(stand_in, changed(settings=Settings(top_k=40), omit=("top_k",)))
    assert line.settings["top_k"] == 40
    assert {"top_k", "top_p"} & stand_in.requests[-1][1].keys() == {"top_p"}


def test_the_cache_is_kept_out_unless_it_is_asked_for():
    vllm, llama_cpp, asked = StandIn(), StandIn("llama.cpp"), [*requests(2), *changed(cache=True)]
    generate(vllm, asked, concurrency=1), generate(llama_cpp, asked, concurrency=1)
    one, other, cached = (body.get("cache_salt") for _, body in vllm.requests[1:])
    assert one and other and one != other and cached is None
    assert [body["cache_prompt"] for _, body in llama_cpp.requests[1:]] == [False, False, True]


def test_64_requests_are_in_flight_together():
    together = threading.Barrier(64, timeout=60)
    stand_in = StandIn(trouble=lambda number, tokens: number > 1 and together.wait() < 0)
    assert len(generate(stand_in, requests(64, 1), concurrency=64, retries=0)) == 64


def test_a_slow_request_holds_up_no_other():
    last_sent, running, widths = threading.Event(), set(), []

    def send(number):
        running.add(number)
        widths.append(len(running))
        if number == 199:
            last_sent.set()
        assert number or last_sent.wait(60)
        running.remove(number)
        return number

    assert list(in_order(send, range(200), 3, before=id)) == list(range(200))
    assert max(widths) <= 3


def test_an_endless_stream_runs_only_so_far_ahead_of_a_slow_request():
    far_ahead, taken = threading.Event(), []

    def send(number):
        if number == 16 * 3 - 1:
            far_ahead.set()
        assert number or far_ahead.wait(60)
        return number

    assert next(in_order(send, count(), 3, before=taken.append)) == 0
    assert len(taken) == 16 * 3


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize("sampled_too", [False, True])
def test_drafts_for_greedy_requests_prove_nothing_of_sampled_ones(dialect, sampled_too):
    def drafts_if(asked):
        return sampled_too or asked["temperature"] == 0

    with serving(StandIn(dialect, speculation="on", drafts_if=drafts_if, drafted=500)) as url:
        server = Server(url, ServerOptions(), pair())
        watch = server.watch()
        greedy = list(server.generate(changed(2, settings=Settings(temperature=0))))
        assert watch.speculated(greedy) is True
        assert watch.counts(greedy).drafted == sum(len(each.token_ids) - 1 for each in greedy)
        assert watch.speculated([*greedy, *server.generate(requests(2))]) is sampled_too


@pytest.mark.parametrize(("drafted", "proved"), [(3, True), (0, False), (None, False)])
def test_a_files_greedy_drafts_prove_nothing_either(tmp_path, drafted, proved):
    greedy, sampled = generate(
        StandIn(), [*changed(settings=Settings(temperature=0)), *requests(1)]
    )
    lines = [
        greedy.model_copy(update={"drafted": 5}),
        sampled.model_copy(update={"drafted": drafted}),
    ]
    write_transcript(tmp_path / "run.jsonl", lines)
    report = audit(tmp_path / "run.jsonl", model=pair(), dtype="float32")
    assert ("distribution[speculation]" not in [each.label for each in report.findings]) == proved


def test_a_counter_that_every_server_of_its_kind_has_is_no_claim_to_speculate():
    with serving(StandIn("llama.cpp")) as url:
        server = Server(url)
        watch = server.watch()
        assert watch.speculated(list(server.generate(requests(2)))) is None
        assert server.counters() == Counts(drafted=0)
