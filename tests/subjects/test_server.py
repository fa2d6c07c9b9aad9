import socket
import threading
from dataclasses import replace

import pytest

from losscheck.errors import SubjectError, UsageError
from losscheck.settings import Settings
from losscheck.subjects import http
from losscheck.subjects.recording import Recorded
from losscheck.subjects.server import Server, ServerOptions
from losscheck.subjects.source import Request
from losscheck.subjects.stand_in_ids import FIRST_STAND_IN
from losscheck.transcript import read_transcript
from tests.subjects.stand_in import OWNERS, StandIn, serving, skip_pauses
from tests.subjects.toy_language import EOS, pair, tokenizer

PROMPT = "the cat"
SECRET = "sk-very-secret-0123"


def requests(count=6, tokens=8):
    ids = tokenizer().encode(PROMPT)
    return [
        Request(ids, Settings(), tokens, prompt=PROMPT, seed=seed, top_logprobs=3)
        for seed in range(count)
    ]


def generate(stand_in, asked=None, suffix="", **options):
    with serving(stand_in) as url:
        server = Server(url + suffix, ServerOptions(**options), pair())
        return list(server.generate(asked or requests()))


def outputs(generations):
    return [(each.token_ids, each.logprobs, each.retokenised) for each in generations]


@pytest.fixture(scope="module")
def expected():
    return outputs(generate(StandIn()))


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in (http.OWN_KEY, *http.OTHER_KEYS):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pauses(monkeypatch):
    return skip_pauses(monkeypatch)


@pytest.mark.parametrize(
    "stand_in",
    [
        *(StandIn(dialect) for dialect in OWNERS),
        StandIn("llama.cpp", routes=("/v1/completions",)),
        StandIn("llama.cpp", defaults={"temperature": 0.8, "top_k": 4, "top_p": 0.5, "min_p": 0.5}),
        StandIn("generic", refuses=("ids", "top_k", "return_token_ids", "min_p")),
    ],
)
def test_every_dialect_gives_the_same_generations(stand_in, expected):
    assert outputs(generate(stand_in)) == expected


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/", "/v1/completions"])
def test_the_url_may_hold_the_route(suffix, expected):
    assert outputs(generate(StandIn(), suffix=suffix)) == expected


def test_a_chat_only_server_is_read_through_the_local_template():
    (line,) = generate(StandIn("generic", routes=("/v1/chat/completions",)), requests(1))
    assert line.prompt_token_ids == tokenizer().encode(f"user {PROMPT} bot")
    assert not line.retokenised


def test_a_refused_setting_is_never_dropped_in_silence():
    filtered = [replace(requests(1)[0], settings=Settings(top_k=3))]
    with pytest.raises(UsageError, match="does not take the setting top_k"):
        generate(StandIn("generic", refuses=("top_k",)), filtered)


def test_with_no_model_a_generic_server_gives_stand_in_ids():
    with serving(StandIn("generic")) as url:
        (line,) = Server(url).generate([replace(requests(1)[0], prompt_token_ids=None)])
    assert min(line.token_ids) >= FIRST_STAND_IN


def test_an_eos_that_is_left_out_is_put_back():
    asked = requests(10, 30)
    honest = [line.token_ids for line in generate(StandIn(), asked)]
    assert any(ids[-1] == EOS for ids in honest)
    hiding = StandIn("generic", hides_eos=True)
    assert [line.token_ids for line in generate(hiding, asked)] == honest


def test_retries_keep_order_and_seed_and_honour_retry_after(pauses, expected):
    troubles = {2: (429, {"Retry-After": "7"}), 4: (500, {}), 5: (503, {})}
    lines = generate(StandIn(trouble=lambda number, tokens: troubles.get(number)))
    assert outputs(lines) == expected
    assert (max(pauses), sum(line.redraws for line in lines)) == (7, 1)


def test_a_reply_that_always_fails_is_kept_in_its_place(pauses, expected):
    def trouble(number, tokens):
        return (500, {}) if tokens == expected[2][0] else None

    lines = generate(StandIn(trouble=trouble), keep_failures=True)
    assert [bool(line.failure) for line in lines] == [False, False, True, False, False, False]
    with pytest.raises(SubjectError, match=r"HTTP 500.*6 attempts"):
        generate(StandIn(trouble=trouble))


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ((429, {}), "stays busy"),
        ((429, {"Retry-After": "86400"}), "stays busy"),
        ((500, {}), "HTTP 500"),
        ((400, {}), "HTTP 400: something broke"),
        ((200, {}), "no known shape: something broke"),
    ],
)
def test_retries_are_bounded(pauses, trouble, message):
    stand_in = StandIn(trouble=lambda number, tokens: trouble)
    with pytest.raises(SubjectError, match=message):
        generate(stand_in, concurrency=1)
    assert len(stand_in.requests) <= 15


def test_a_server_that_hangs_times_out(pauses):
    release = threading.Event()
    stand_in = StandIn(trouble=lambda number, tokens: release.wait(30) and None)
    with serving(stand_in) as url:
        server = Server(url, ServerOptions(timeout=0.3))
        with pytest.raises(SubjectError, match="--timeout"):
            list(server.generate(requests(1)))
        release.set()


def test_a_dead_server_is_named_without_the_keys_in_its_url():
    with socket.socket() as held:  # bound but not listening, so the port is ours and refuses
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(SubjectError, match=f"cannot connect to http://{address}") as caught:
            Server(f"http://me:{SECRET}@{address}/{SECRET}/v1?api_key={SECRET}")
    assert SECRET not in str(caught.value)


def test_a_redirect_to_another_server_is_not_followed():
    other = StandIn()
    with serving(other) as elsewhere, pytest.raises(SubjectError, match="never followed"):
        generate(StandIn(trouble=lambda *_: (307, {"Location": f"{elsewhere}/v1/completions"})))
    assert not other.requests


@pytest.mark.parametrize("variable", ["LOSSCHECK_API_KEY", "OPENAI_API_KEY", "MINE"])
def test_the_key_comes_from_the_environment(monkeypatch, expected, variable):
    monkeypatch.setenv(variable, SECRET)
    named = variable if variable == "MINE" else None
    assert outputs(generate(StandIn(key=SECRET), key_variable=named)) == expected


def test_a_wrong_key_is_not_repeated(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with pytest.raises(SubjectError, match=r"HTTP 401.*Bearer \*\*\*.*LOSSCHECK_API_KEY"):
        generate(StandIn(key="another"))


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize(("speculation", "ran"), [(None, None), ("idle", False), ("on", True)])
def test_whether_speculation_ran(dialect, speculation, ran):
    with serving(StandIn(dialect, speculation=speculation, drafted=500)) as url:
        server = Server(url)
        list(server.generate(requests(2)))
        assert server.speculation_ran() is ran


def test_an_interrupted_recording_resumes_without_asking_twice(tmp_path, expected):
    path, stand_in = tmp_path / "run.jsonl", StandIn()
    with serving(stand_in) as url:
        server = Server(url, ServerOptions(concurrency=1))
        stream = Recorded(server, path).generate(requests())
        next(stream), next(stream)
        assert len(list(read_transcript(path))) == 2
        stream.close()
        path.write_text(path.read_text() + '{"format_version": 1, "tok')
        with pytest.raises(UsageError, match="--resume"):
            Recorded(server, path)
        asked = len(stand_in.requests)
        assert outputs(Recorded(server, path, resume=True).generate(requests())) == expected
        assert len(stand_in.requests) == asked + 4
        with pytest.raises(UsageError, match="another source, prompt, seed or setting"):
            list(Recorded(server, path, resume=True).generate(requests(tokens=9)))
    assert outputs(read_transcript(path)) == expected
