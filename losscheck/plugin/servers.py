"""Servers as subjects of `parametrize_with_checks`: a URL with a probe, or a command."""

import atexit
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from losscheck.errors import UsageError

if TYPE_CHECKING:
    from losscheck.checks.server.hosting import Host
    from losscheck.checks.server.options import ServerCheckOptions
    from losscheck.report import Report


class _Running:
    """The server that this process has started. It serves every scenario, and then makes way."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._hosts: dict[object, Host] = {}
        atexit.register(self._stack.close)

    def host(self, options: "ServerCheckOptions") -> "Host":
        from losscheck.checks.server.hosting import hosted

        key = (options.url, options.serve, options.probe, options.family)
        host = self._hosts.get(key)
        if host is None or (host.launched and host.launched.process.poll() is not None):
            self._hosts.clear()
            self._stack.close()
            host = self._hosts[key] = self._stack.enter_context(hosted(options))
        return host


_running = _Running()


def is_server(subject: object, options: Mapping[str, Any]) -> bool:
    """A URL without a probe is audited instead."""
    return isinstance(subject, str) and ("{port}" in subject or "probe" in options)


def labels(subject: str, options: Mapping[str, Any]) -> list[str]:
    return _options(subject, options).labels()


def check(subject: str, options: Mapping[str, Any]) -> "Report":
    from losscheck.checks.server.run import check_at

    chosen = _options(subject, options)
    return check_at(_running.host(chosen), chosen)


def _options(subject: str, options: Mapping[str, Any]) -> "ServerCheckOptions":
    from losscheck.checks.server.options import KEYWORDS, ServerCheckOptions

    given = {name: value for name, value in options.items() if name != "device"}
    if unknown := given.keys() - KEYWORDS:
        raise UsageError(f"a check of a server has no option {min(unknown)!r}")
    given["serve" if "{port}" in subject else "url"] = subject
    return ServerCheckOptions(**given)
