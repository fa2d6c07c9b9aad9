"""A server's URL: where its routes are, and which of its parts are secret."""

import re
from base64 import b64encode

import httpx

from losscheck.errors import UsageError
from losscheck.subjects.redaction import HIDDEN

_URL = re.compile(r"https?://|(\S+@)?(localhost|\d+(\.\d+){3}|\[[\da-f:]+\]):\d+([/?]|$)", re.I)
_OPENAI_ROUTE = re.compile(r"(/chat/completions|/completions|/models)$")
_OWN_ROUTE = re.compile(r"(/completion|/api/generate|/api/chat)$")
_VERSION = re.compile(r"/v\d\w*(/|$)")
_KEY_IN_PATH = re.compile(r"sk-[\w-]+|(?=[\w-]*\d)[\w-]{20,}")
# A password with one of /?# in it would be read as a port and a path.
_SPLIT_PASSWORD = re.compile(r"\w+://[^/?#@]*:[^/?#@]*[/?#][^@=]*(?<!/)@")


def is_url(spec: str) -> bool:
    return bool(_URL.match(spec.strip()))


def public_url(spec: str) -> str:
    """The URL without the parts that may hold a key."""
    url = parse_url(spec)
    path = _KEY_IN_PATH.sub(HIDDEN, url.path).rstrip("/")
    return f"{url.scheme}://{url.netloc.decode()}{path}"


def parse_url(spec: str) -> httpx.URL:
    """No error shows the URL, since it may hold a key."""
    spec = spec.strip()
    spec = spec if re.match(r"\w+://", spec) else f"http://{spec}"
    if _SPLIT_PASSWORD.match(spec):
        raise UsageError("the server's URL is malformed; percent-encode any /?# in its password")
    try:
        url = httpx.URL(spec)
    except (httpx.InvalidURL, UnicodeError):
        raise UsageError("the server's URL is malformed") from None
    if not url.host or (url.port or 0) > 65535:
        raise UsageError("the server's URL needs a host and a valid port")
    return url


def secrets_in(url: httpx.URL) -> list[str]:
    basic = b64encode(f"{url.username}:{url.password}".encode()).decode().rstrip("=")
    user = [url.password or url.username, basic] if url.userinfo else []
    query = [value or name for name, value in url.params.multi_items()]
    return [*user, *query, *_KEY_IN_PATH.findall(url.path)]


def bases_of(url: httpx.URL) -> tuple[str, list[str]]:
    """The path of the engine's own routes, and the paths that OpenAI's may be under, best first.

    A path with no version in it is either an API's base or a proxy's prefix before `/v1`.
    """
    path = _OWN_ROUTE.sub("", url.path.rstrip("/"))
    base = _OPENAI_ROUTE.sub("", path)
    if base.endswith("/v1"):
        return base.removesuffix("/v1"), [base]
    if base != path or _VERSION.search(base):
        return base, [base, f"{base}/v1"]
    return base, [f"{base}/v1", base] if base else ["/v1"]
