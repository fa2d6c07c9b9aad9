"""What a check of a server was asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from losscheck.checks.server.scenarios import DEFAULT_TOKENS, SCENARIOS
from losscheck.errors import UsageError
from losscheck.judges.options import Options, names_in
from losscheck.judges.rounding import Precision
from losscheck.keywords import Progress, given
from losscheck.models.devices import dtype_name
from losscheck.serving.workload import LEAST_CONTEXT, ServerScenario
from losscheck.settings import ORDERS
from losscheck.subjects.launch import START_SECONDS
from losscheck.subjects.server import ServerOptions


@dataclass(frozen=True, kw_only=True)
class ServerCheckOptions:
    url: str | None = None
    serve: str | None = None
    probe: str | Path | None = None
    family: str | None = None
    only: str | Sequence[str] | None = None
    skip: str | Sequence[str] | None = None
    dtype: Any = None
    logit_tolerance: float | None = None
    order: str = "auto"
    resolution: float | None = None
    max_tokens: int = DEFAULT_TOKENS
    max_context: int | None = None
    resend: str | Path | None = None
    concurrency: int | None = None
    served_model: str | None = None
    api_key_env: str | None = None
    timeout: float | None = None
    start_timeout: float = START_SECONDS
    seed: int = 0
    alpha: float = 1e-6
    strict: bool = False
    fail_fast: bool = False
    progress: Progress = lambda *_: None

    def __post_init__(self) -> None:
        if (self.url is None) == (self.serve is None):
            raise UsageError("give either a server's URL, or with --serve the command to start it")
        if self.url is not None and self.probe is None:
            raise UsageError(
                "a server is checked on a probe: write one with `losscheck probe DIR`, serve it, "
                "and pass --probe DIR. For a server that holds a real model, use `losscheck audit`"
            )
        for name, least in (
            ("max_tokens", 1),
            ("max_context", LEAST_CONTEXT),
            ("start_timeout", 1),
        ):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise UsageError(f"{name} must be {least} or more, not {value}")
        if self.order not in ("auto", *ORDERS):
            raise UsageError(f"unknown order {self.order!r}; known: auto, {', '.join(ORDERS)}")
        if self.resend and (self.only or self.skip):
            raise UsageError("--resend sends its file and no scenario, so it takes no only or skip")
        known = {f"{check}[{s.name}]" for s in SCENARIOS for check in (*s.checks, "all")}
        for name in (*names_in(self.only), *names_in(self.skip)):
            if ("[" in name or name == "all") and name not in known:
                listed = "; ".join(scenario.name for scenario in SCENARIOS)
                raise UsageError(f"a server has no {name!r}; its scenarios are: {listed}")
        if not (self.scenarios and self.precision and self.server):
            raise UsageError("only and skip leave no scenario")

    @cached_property
    def common(self) -> Options:
        names = ("seed", "alpha", "resolution", "only", "skip")
        return Options(**{name: getattr(self, name) for name in names})

    @cached_property
    def precision(self) -> Precision:
        return Precision.of(self.dtype, self.logit_tolerance)

    @cached_property
    def server(self) -> ServerOptions:
        values = {
            "concurrency": self.concurrency,
            "model": self.served_model,
            "key_variable": self.api_key_env,
            "timeout": self.timeout,
        }
        return ServerOptions(keep_failures=True, **given(values))

    @property
    def scenarios(self) -> list[ServerScenario]:
        """Those that are selected. Their sizes do not depend on the selection."""
        selects, scale = self.common.selects, self.max_tokens / DEFAULT_TOKENS
        return [s.scaled(scale) for s in SCENARIOS if any(selects(c, s.name) for c in s.checks)]

    def labels(self) -> list[str]:
        """Values for `only` that run the scenarios one at a time."""
        return [label for s in self.scenarios for label in self.common.labels(s.name, s.checks)]

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as they go into a report or a command."""
        values = {
            each.name: value
            for each in fields(self)
            if (value := getattr(self, each.name)) != each.default
            and each.name not in ("url", "progress")
        }
        lists = {name: names_in(values[name]) for name in ("only", "skip") if name in values}
        paths = {name: str(values[name]) for name in ("probe", "resend") if name in values}
        dtype = {"dtype": dtype_name(self.precision.dtype)} if self.precision.dtype else {}
        return values | lists | paths | dtype


KEYWORDS = frozenset(each.name for each in fields(ServerCheckOptions))
