"""Nothing leaks, and nothing is lost: keys, Ctrl-C, progress, and subjects that misbehave."""

import base64
import html
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

import losscheck
from losscheck.report.interrupted import Interrupted
from tests.cli.test_main import run
from tests.subjects.stand_in import StandIn, serving, skip_pauses
from tests.subjects.toy_language import pair

KEY = "made-up/key+0123<4567>89="


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    skip_pauses(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize(
    "encode",
    [
        lambda key: key,
        lambda key: key.replace("/", "\\/"),
        lambda key: "".join(f"\\u{ord(each):04X}" if not each.isalnum() else each for each in key),
        lambda key: quote(key, safe=""),
        lambda key: quote_plus(quote_plus(key)),
        html.escape,
        lambda key: base64.b64encode(key.encode()).decode(),
    ],
    ids=["plain", "json", "unicode", "url", "url twice", "html", "base64"],
)
@pytest.mark.parametrize("status", [400, 500])
def test_an_echoed_key_reaches_no_output(encode, status, monkeypatch):
    monkeypatch.setenv("LOSSCHECK_API_KEY", KEY)
    stand_in = StandIn()
    post, echo = stand_in.post, f'{{"msg": "bad key {encode(KEY)}"}}'
    stand_in.post = lambda path, body: (status, echo) if stand_in.requests else post(path, body)
    with serving(stand_in) as url:
        result = run("audit", url, "--json", "r.json", "--record", "r.jsonl")
    everything = result.output + "".join(path.read_text() for path in Path().glob("*.json*"))
    assert (result.exit_code, "bad key ***" in everything) == (2, True)
    assert encode(KEY)[:12] not in everything


@pytest.mark.parametrize(
    "line",
    [
        "audit me:hunter2@127.0.0.1:{}",
        "audit me:hunter2@127.0.0.1",
        "audit ftp://me:hunter2@127.0.0.1:{}",
        "audit http://me:hunter2/x@127.0.0.1:{}",
        "audit 127.0.0.1:{}/v1?key=hunter2",
        "diagnose --baseline me:hunter2@localhost:{} --candidate a.jsonl",
        "me:hunter2@127.0.0.1:{}",
        "audit a.jsonl me:hunter2@127.0.0.1:{}",
    ],
)
def test_a_password_in_an_address_is_never_printed(line, monkeypatch):
    monkeypatch.setenv("LOSSCHECK_TRACEBACK", "1")
    with socket.socket() as closed:  # bound, so that the port is ours, and not listening
        closed.bind(("127.0.0.1", 0))
        result = run(*line.format(closed.getsockname()[1]).split())
    assert (result.exit_code, "hunter2" in result.output) == (2, False)


@pytest.fixture
def stalling(ctrl_c_interrupts):
    """A server that presses Ctrl-C at a request, and holds all from then on until the test ends."""
    stand_in, over, once = StandIn(), threading.Event(), threading.Lock()
    post, stand_in.gave_up = stand_in.post, False

    def answer(path, body):
        if len(stand_in.requests) >= stand_in.answers:
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            stand_in.gave_up |= not over.wait(60)
        return post(path, body)

    stand_in.post = answer
    with serving(stand_in) as stand_in.url:
        yield stand_in
        over.set()


@pytest.mark.parametrize(
    ("line", "answers"),
    [("audit {}", 0), ("audit {}", 3), ("diagnose --baseline {0} --candidate {0}", 3)],
)
def test_ctrl_c_does_not_wait_for_a_stalled_server(stalling, line, answers):
    stalling.answers = answers
    result = run(*line.format(stalling.url).split(), "--json", "r.json")
    assert (result.exit_code, stalling.gave_up) == (130, False)
    assert result.stdout.startswith("INCONCLUSIVE") and "interrupted" in result.stdout
    assert json.loads(Path("r.json").read_text())["verdict"] == "inconclusive"


@pytest.mark.parametrize(("applied", "verdict"), [(1.0, "inconclusive"), (4.0, "fail")])
def test_the_report_so_far_holds_what_was_judged(applied, verdict):
    calls = count()

    def decode(target, prompt, max_new_tokens):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return losscheck.reference.decode_plain(target, prompt, max_new_tokens, temperature=applied)

    with pytest.raises(Interrupted) as caught:
        losscheck.audit(
            decode, model=pair(), dtype="float32", settings={"temperature": 1}, fill_budget=True
        )
    assert caught.value.report.verdict == verdict


def test_without_a_terminal_progress_is_plain_lines(monkeypatch):
    monkeypatch.setattr("losscheck.cli.common._NEW_STEP_PAUSE", 0)
    with serving(StandIn()) as url:
        result = run("audit", url, "--max-tokens", "8", "--max-new-tokens", "2", "--json", "r.json")
    assert " of 8\n" in result.stderr and " of 8\n" not in result.stdout
    assert not {"\x1b", "\r"} & set(result.stderr)


def test_a_subject_that_prints_and_moves_leaves_the_outputs_alone():
    Path("elsewhere").mkdir()
    Path("rude.py").write_text(
        "import os, torch\n"
        f"os.chdir({str(Path('elsewhere').absolute())!r})\n"
        "def sample(logits):\n"
        "    os.write(1, b'from a kernel\\n')\n"
        "    return torch.multinomial(logits.softmax(-1), 1)[:, 0]\n"
    )
    line = "-m losscheck check rude.py:sample --only distribution[plain] --json - --html r.html"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert ("from a kernel" in done.stderr, Path("r.html").exists()) == (True, True)
    assert os.listdir("elsewhere") == []
