"""JSON over HTTP to one server: bounded retries, no foreign redirects, no key in a message."""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from threading import Event
from typing import Any

import httpx

from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.redaction import Redactor
from losscheck.subjects.replies import error_in
from losscheck.subjects.urls import bases_of, parse_url, public_url, secrets_in
from losscheck.subjects.urls import is_url as is_url
from losscheck.transcript.records import MAX_RECORD_CHARACTERS

OWN_KEY = "LOSSCHECK_API_KEY"
# These were set for other programs, so they go only to a server that has asked for a key.
OTHER_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY", "OPENAI_API_KEY")

_BUSY = (429, 503, 529)  # turned away at the door, so that trying again cannot depend on an output
_NOT_HERE = (404, 405)
_BROKEN = (408, 500, 502, 504)
_BROKEN_BY_OUTPUT = "Failed to parse input"  # llama.cpp, on invalid UTF-8: a retry is a redraw
_LONGEST_WAIT = 120.0  # seconds; a server that asks for more is out of quota, not busy
_LOOKUP_TIMEOUT = 10.0
_NO_WORD = 16  # characters; a shorter key, such as "anything", may be a model's honest output
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")


class Refused(SubjectError):
    """The server understood the request and would not serve it."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Failed(SubjectError):
    """The server took the request and broke on every attempt."""


class Unreachable(SubjectError):
    """Nothing listens at the server's address."""


class TimedOut(Failed):
    """The server took the request and did not finish in time."""


@dataclass(frozen=True)
class Answer:
    body: Any
    redraws: int  # earlier attempts that failed after the server may have begun to generate


@dataclass(frozen=True)
class _Call:
    body: dict[str, Any] | None = None  # None for a GET
    until: Callable[[str], bool] | None = None  # whether to hang up, given the reply so far


class Client:
    """Any number of threads may share one.

    A path that starts with `/v1/` is one of OpenAI's routes, and goes under the base that the
    user gave. Any other, such as `/tokenize` or `/api/generate`, goes beside that `/v1`.
    """

    def __init__(self, spec: str, *, key_variable: str | None, timeout: float, retries: int):
        url = parse_url(spec)
        self.name = public_url(spec)
        self.wants_chat = url.path.rstrip("/").endswith("/chat/completions")
        self.root, self._bases = bases_of(url)
        self._url = url.copy_with(username="", password="", fragment=None)
        self._timeout, self._retries = timeout, retries
        self._keys = _keys(key_variable)
        self._key = self._keys[0]
        self._key_variable = key_variable or f"{OWN_KEY} or OPENAI_API_KEY"
        self._basic = (url.username, url.password) if url.userinfo else None
        secrets = [*filter(None, self._keys), *secrets_in(url)]
        self.redact = Redactor(secrets)
        self._redact_reply = Redactor(secret for secret in secrets if len(secret) >= _NO_WORD)
        self._sockets: dict[object, socket.socket] = {}
        self._reached = False
        self._closed = Event()
        self._http = httpx.Client(
            trust_env=not _LOOPBACK.fullmatch(url.host),
            # A connection that the server closes while idle would look like a lost reply.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        """Also ends the requests in flight, whose threads would wait out the timeout."""
        self._closed.set()
        for open_socket in list(self._sockets.values()):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        self._http.close()

    def look_up(self, path: str) -> Any:
        """What a GET returns, as JSON or else as text; None where the server has no such page."""
        try:
            content, _ = self._send(path, _Call(), retries=3)
        except (Refused, Failed):
            return None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return content

    def post(self, path: str, body: dict[str, Any]) -> Answer:
        content, redraws = self._send(path, _Call(body), self._retries)
        try:
            return Answer(json.loads(content), redraws)
        except (ValueError, RecursionError):
            shown = self.excerpt(content)
            raise SubjectError(f"{self.name} answered {path} with no JSON: {shown}") from None

    def stream(
        self, path: str, body: dict[str, Any], until: Callable[[str], bool] | None = None
    ) -> Answer:
        """The reply as text. The connection is dropped once `until` holds of what has arrived."""
        return Answer(*self._send(path, _Call(body, until), self._retries))

    def pause(self, seconds: float) -> None:
        if seconds and self._closed.wait(seconds):
            raise SubjectError(f"the connection to {self.name} was closed")

    def _send(self, path: str, call: _Call, retries: int) -> tuple[str, int]:
        """Send the same body, seed and all, until it is served or the retries are spent."""
        redraws = waits = 0
        while True:
            pause = 0.1 * 2 ** min(redraws + waits, 6)
            try:
                status, headers, content = self._routed(path, call)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                waits += 1
                if not self._reached or waits > retries:
                    reason = self.excerpt(str(error))
                    raise Unreachable(f"cannot connect to {self.name}: {reason}") from None
            except httpx.TimeoutException:
                redraws += 1
                problem = f"gave no answer to {path} in time; --timeout allows more"
                if call.body is None or redraws > min(retries, 1):  # each one is a long wait
                    raise TimedOut(f"{self.name} {problem}") from None
            except httpx.HTTPError as error:
                redraws += 1
                problem = f"broke off {path}: {self.excerpt(str(error))}"
            else:
                if status == 200:
                    return self._redact_reply(content.decode(errors="replace")), redraws
                reason = self._reason(content)
                problem = f"answered {path} with HTTP {status}: {reason}"
                if status not in (*_BUSY, *_BROKEN):
                    raise Refused(f"{self.name} {problem}{self._advice(status)}", status, reason)
                if _BROKEN_BY_OUTPUT in reason:
                    raise Failed(f"{self.name} {problem}")
                pause = max(pause, _retry_after(headers))
                waits, redraws = waits + (status in _BUSY), redraws + (status in _BROKEN)
                if waits > 2 * retries or pause > _LONGEST_WAIT:
                    raise Refused(f"{self.name} stays busy: it {problem}", status, reason)
            if redraws > retries:
                raise Failed(f"{self.name} {problem} ({redraws} attempts)")
            self.pause(pause)

    def _routed(self, path: str, call: _Call) -> tuple[int, httpx.Headers, bytes]:
        if not path.startswith("/v1/"):
            return self._with_key(self.root + path, call)
        answers = []
        for base in self._bases:
            answers.append(answer := self._with_key(base + path.removeprefix("/v1"), call))
            if answer[0] == 200 and call.body is not None:
                self._bases = [base]
            if answer[0] not in _NOT_HERE:
                return answer
        return answers[0]

    def _with_key(self, path: str, call: _Call) -> tuple[int, httpx.Headers, bytes]:
        for key in dict.fromkeys([self._key, *self._keys]):
            status, headers, content = self._once(path, call, key)
            if status not in (401, 403):
                self._key = key
                break
        return status, headers, content

    def _once(self, path: str, call: _Call, key: str | None) -> tuple[int, httpx.Headers, bytes]:
        url = self._url.copy_with(path=path)
        timeout = min(self._timeout, _LOOKUP_TIMEOUT) if call.body is None else self._timeout
        deadline = time.monotonic() + timeout
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        for _ in range(4):
            with (
                self._watching() as trace,
                self._http.stream(
                    "GET" if call.body is None else "POST",
                    url,
                    content=None if call.body is None else json.dumps(call.body),
                    headers=headers,
                    auth=None if key else self._basic,
                    timeout=httpx.Timeout(timeout, connect=min(timeout, _LOOKUP_TIMEOUT)),
                    extensions={"trace": trace},
                ) as response,
            ):
                self._reached = True
                content = self._read(response, deadline, call)
            target = response.next_request.url if response.next_request else None
            if target is None or (target.scheme, target.netloc) != (url.scheme, url.netloc):
                break
            url = target
        return response.status_code, response.headers, content

    @contextmanager
    def _watching(self) -> Iterator[Callable[[str, dict[str, Any]], None]]:
        """Yield an httpx trace that keeps one request's socket where `close` finds it."""

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith(("connect_tcp.complete", "start_tls.complete")):
                self._sockets[trace] = info["return_value"].get_extra_info("socket")

        try:
            yield trace
        finally:
            self._sockets.pop(trace, None)

    def _read(self, response: httpx.Response, deadline: float, call: _Call) -> bytes:
        content = bytearray()
        for piece in response.iter_bytes():
            content += piece
            if call.until and response.is_success and call.until(content.decode(errors="replace")):
                break
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the reply trickles")
            if len(content) > MAX_RECORD_CHARACTERS:
                limit = f"{MAX_RECORD_CHARACTERS:,} bytes"
                raise SubjectError(f"{self.name} sent a reply beyond the limit of {limit}")
        return bytes(content)

    def _reason(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            text = error_in(json.loads(text)) or text
        return self.excerpt(text)

    def excerpt(self, text: str) -> str:
        return " ".join(self.redact(text)[:2000].split())[:300] or "no reason given"

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return f". Put the server's key in {self._key_variable}"
        if 300 <= status < 400:
            return ". A redirect to another host is never followed; give that URL itself"
        return ""


def _keys(variable: str | None) -> list[str | None]:
    """The keys to try, in order. None stands for no key."""
    if variable and not os.environ.get(variable, "").strip():
        raise UsageError("--api-key-env must name an environment variable that is set")
    own = variable or OWN_KEY
    names = [own] if os.environ.get(own, "").strip() else OTHER_KEYS
    found = {name: key for name in names if (key := os.environ.get(name, "").strip())}
    usable: list[str | None] = [k for k in found.values() if k.isascii() and k.isprintable()]
    if own in found and not usable:
        raise UsageError(f"the key in {own} holds characters that a header cannot carry")
    return usable if own in found else [None, *usable]


def _retry_after(headers: httpx.Headers) -> float:
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
