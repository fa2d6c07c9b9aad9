"""JSON over HTTP to one server: bounded retries, no foreign redirects, no key in a message."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from threading import Event
from typing import Any
from urllib.parse import unquote

import httpx

from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.replies import error_in
from losscheck.transcript.records import MAX_RECORD_CHARACTERS

OWN_KEY = "LOSSCHECK_API_KEY"
# These were set for other programs, so they go only to a server that has asked for a key.
OTHER_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY", "OPENAI_API_KEY")

_ROUTE = re.compile(r"(/v1)?(/chat/completions|/completions?|/models)?/*$")
_KEY_IN_PATH = re.compile(r"sk-[\w-]+|(?=[\w-]*\d)[\w-]{20,}")
_BUSY = (429, 503)  # turned away at the door, so that trying again cannot depend on an output
_BROKEN = (408, 500, 502, 504)
_BROKEN_BY_OUTPUT = "Failed to parse input"  # llama.cpp, on invalid UTF-8: a retry is a redraw
_LONGEST_WAIT = 120.0  # seconds; a server that asks for more is out of quota, not busy
_LOOKUP_TIMEOUT = 10.0
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")


class Refused(SubjectError):
    """The server understood the request and would not serve it."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Failed(SubjectError):
    """The server took the request and broke on every attempt."""


class TimedOut(Failed):
    """The server took the request and did not finish in time."""


@dataclass(frozen=True)
class Answer:
    body: Any
    redraws: int  # earlier attempts that failed after the server may have begun to generate


def is_url(spec: str) -> bool:
    return bool(re.match(r"https?://|(localhost|\d+(\.\d+){3}):\d+(/|$)", spec.strip(), re.I))


def public_url(spec: str) -> str:
    """The URL without the parts that may hold a key."""
    url = _parsed(spec)
    path = _KEY_IN_PATH.sub("***", url.path).rstrip("/")
    return f"{url.scheme}://{url.netloc.decode()}{path}"


class Client:
    def __init__(self, spec: str, *, key_variable: str | None, timeout: float, retries: int):
        url = _parsed(spec)
        self.name = public_url(spec)
        self.wants_chat = url.path.rstrip("/").endswith("/chat/completions")
        self.root = _ROUTE.sub("", url.path, count=1)
        self._url = url.copy_with(username="", password="", fragment=None)
        self._timeout, self._retries = timeout, retries
        self._keys = _keys(key_variable)
        self._key = self._keys[0]
        self._key_variable = key_variable or f"{OWN_KEY} or OPENAI_API_KEY"
        self._basic = (url.username, url.password) if url.userinfo else None
        inside = [url.password or url.username, *url.params.values()]
        inside += _KEY_IN_PATH.findall(url.path)
        self._secrets = {secret for secret in (*self._keys, *inside) if secret}
        self._secrets |= {unquote(secret) for secret in self._secrets}
        self._reached = False
        self._closed = Event()
        self._http = httpx.Client(
            trust_env=not _LOOPBACK.fullmatch(url.host),
            # A connection that the server closes while idle would look like a lost reply.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            whole_word = rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(whole_word if len(secret) < 8 else re.escape(secret), "***", text)
        return text

    def look_up(self, path: str) -> Any:
        """What a GET returns, as JSON or else as text; None where the server has no such page."""
        try:
            content, _ = self._send(path, None, retries=3)
        except (Refused, Failed):
            return None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return content.decode(errors="replace")

    def post(self, path: str, body: dict[str, Any]) -> Answer:
        content, redraws = self._send(path, body, self._retries)
        try:
            return Answer(json.loads(content.decode(errors="replace")), redraws)
        except (ValueError, RecursionError):
            shown = self._excerpt(content.decode(errors="replace"))
            raise SubjectError(f"{self.name} answered {path} with no JSON: {shown}") from None

    def _send(self, path: str, body: dict[str, Any] | None, retries: int) -> tuple[bytes, int]:
        """Send the same body, seed and all, until it is served or the retries are spent."""
        redraws = waits = 0
        while True:
            pause = 0.1 * 2 ** min(redraws + waits, 6)
            try:
                status, headers, content = self._with_key(path, body)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                waits += 1
                if not self._reached or waits > retries:
                    reason = self._excerpt(str(error))
                    raise SubjectError(f"cannot connect to {self.name}: {reason}") from None
            except httpx.TimeoutException:
                redraws += 1
                problem = f"gave no answer to {path} in time; --timeout allows more"
                if body is None or redraws > min(retries, 1):  # each one is a long wait
                    raise TimedOut(f"{self.name} {problem}") from None
            except httpx.HTTPError as error:
                redraws += 1
                problem = f"broke off {path}: {self._excerpt(str(error))}"
            else:
                if status == 200:
                    return content, redraws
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
            if self._closed.wait(pause):
                raise SubjectError(f"the connection to {self.name} was closed")

    def _with_key(self, path: str, body: dict[str, Any] | None) -> tuple[int, httpx.Headers, bytes]:
        for key in dict.fromkeys([self._key, *self._keys]):
            status, headers, content = self._once(path, body, key)
            if status not in (401, 403):
                self._key = key
                break
        return status, headers, content

    def _once(
        self, path: str, body: dict[str, Any] | None, key: str | None
    ) -> tuple[int, httpx.Headers, bytes]:
        url = self._url.copy_with(path=self.root + path)
        timeout = min(self._timeout, _LOOKUP_TIMEOUT) if body is None else self._timeout
        deadline = time.monotonic() + timeout
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        for _ in range(4):
            with self._http.stream(
                "GET" if body is None else "POST",
                url,
                content=None if body is None else json.dumps(body),
                headers=headers,
                auth=None if key else self._basic,
                timeout=httpx.Timeout(timeout, connect=min(timeout, _LOOKUP_TIMEOUT)),
            ) as response:
                self._reached = True
                content = self._read(response, deadline)
            target = response.next_request.url if response.next_request else None
            if target is None or (target.scheme, target.netloc) != (url.scheme, url.netloc):
                break
            url = target
        return response.status_code, response.headers, content

    def _read(self, response: httpx.Response, deadline: float) -> bytes:
        content = bytearray()
        for piece in response.iter_bytes():
            content += piece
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
        return self._excerpt(text)

    def _excerpt(self, text: str) -> str:
        return " ".join(self.redact(text)[:2000].split())[:300] or "no reason given"

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return f". Put the server's key in {self._key_variable}"
        if 300 <= status < 400:
            return ". A redirect to another host is never followed; give that URL itself"
        return ""


def _parsed(spec: str) -> httpx.URL:
    spec = spec.strip()
    try:
        url = httpx.URL(spec if "://" in spec else f"http://{spec}")
    except (httpx.InvalidURL, UnicodeError):
        raise UsageError("the server's URL is malformed") from None  # it may hold a key
    if not url.host or (url.port or 0) > 65535:
        raise UsageError("the server's URL needs a host and a valid port")
    return url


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
