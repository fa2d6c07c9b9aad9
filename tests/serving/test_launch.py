"""A command that starts a server: each way that it goes wrong, and that its process always ends."""

import shlex
import signal
import subprocess
import sys
import time

import httpx
import pytest

from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.launch import launch

PYTHON = f"{shlex.quote(sys.executable)} -I -S"
# A worker holds the port, as in an engine, and neither it nor its parent heeds a request to end.
STUBBORN = (
    f"{PYTHON} -c "
    + shlex.quote("""
import http.server, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    os.wait()
address = "127.0.0.1", int(sys.argv[1])
http.server.HTTPServer(address, http.server.BaseHTTPRequestHandler).serve_forever()
""")
    + " {port}"
)
HOLDER = """
import signal, sys, time
from losscheck.subjects.launch import launch
signal.signal(signal.SIGINT, signal.default_int_handler)
with launch(sys.argv[1], {}) as launched:
    print(launched.url, flush=True)
    time.sleep(600)
"""


def goes_away(url):
    for _ in range(300):
        try:
            httpx.get(url, trust_env=False, verify=False)
        except httpx.ConnectError:
            return True
        except httpx.HTTPError:
            pass
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve {target}", "must hold {port}"),
        ("serve '{port}", "cannot be split"),
        ("no-such-engine --port {port}", "cannot start 'no-such-engine'"),
        ("A=1 serve {port}", "env NAME=VALUE"),
    ],
)
def test_a_command_that_cannot_run_is_refused(command, cause):
    with pytest.raises(UsageError, match=cause), launch(command, {}):
        pass


def test_a_server_that_exits_is_reported_with_the_end_of_its_log():
    command = (
        PYTHON + """ -c 'import sys; sys.exit("no room for " + sys.argv[1])' {target} {port}"""
    )
    expected = r"(?s)ended with status 1.*no room for my \$probe"
    with pytest.raises(SubjectError, match=expected), launch(command, {"target": "my $probe"}):
        pass


def test_a_server_that_never_answers_is_given_up():
    command = PYTHON + " -c 'import time; time.sleep(600)' {port}"
    with pytest.raises(SubjectError, match=r"did not answer .* within 1 s"), launch(command, {}, 1):
        pass


def test_its_workers_end_with_the_block():
    with pytest.raises(ZeroDivisionError), launch(STUBBORN, {}) as launched:
        raise ZeroDivisionError
    assert launched.process.poll() == -signal.SIGKILL
    assert goes_away(launched.url)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_they_end_when_losscheck_is_interrupted_or_killed(how):
    with subprocess.Popen([sys.executable, "-c", HOLDER, STUBBORN], stdout=subprocess.PIPE) as ours:
        url = ours.stdout.readline().decode().strip()
        ours.send_signal(how)
    assert goes_away(url)
