"""`losscheck check`: check a function, or a server that holds a probe."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from losscheck.cli import common
from losscheck.cli.common import (
    Alpha,
    Device,
    Html,
    Json,
    Junit,
    Seed,
    Strict,
    as_keywords,
    emit,
    finish,
    option,
    progress,
)
from losscheck.errors import UsageError

if TYPE_CHECKING:
    from losscheck.report import Report

_ADDRESS = "FILE.py:FUNCTION"
_FOR_SERVERS = (
    *("probe", "family", "max_tokens", "max_context", "concurrency", "logit_tolerance"),
    *("resend", "served_model", "api_key_env", "start_timeout"),
)


def check(
    context: typer.Context,
    subject: Annotated[
        str | None, typer.Argument(metavar=f"[{_ADDRESS} | URL]", show_default=False)
    ] = None,
    only: Annotated[
        list[str] | None, option("NAME", "Run only this check, or check[scenario]. Repeatable.")
    ] = None,
    skip: Annotated[
        list[str] | None, option("NAME", "Leave out this check, or check[scenario]. Repeatable.")
    ] = None,
    list_scenarios: Annotated[
        bool, Option("--list", help="Print the scenarios, as values for --only, and run none.")
    ] = False,
    fail_fast: Annotated[
        bool, Option("--fail-fast", help="Stop after the first scenario that fails.")
    ] = False,
    method: Annotated[str | None, option("NAME", "auto (the default), exact or sample.")] = None,
    dtype: Annotated[
        str | None, option("T", "The precision to run in: float32, float16 or bfloat16.")
    ] = None,
    tolerance: Annotated[
        float | None, option("TV", "The total variation that is put down to rounding.")
    ] = None,
    resolution: Annotated[
        float | None, option("TV", "The total variation that a pass must rule out.")
    ] = None,
    max_samples: Annotated[
        int | None, option("N", "The most samples to draw in one scenario.")
    ] = None,
    order: Annotated[
        str | None, option("ENGINE", "Decoders, samplers: pin the order of the settings.")
    ] = None,
    baseline: Annotated[
        str | None, option(_ADDRESS, "Decoders: judge against this plain decoder.")
    ] = None,
    families: Annotated[
        list[str] | None,
        option(
            "A,B", "Decoders: the toy targets, of attention (the default), window, hybrid, moe."
        ),
    ] = None,
    reserved_ids: Annotated[
        list[str] | None, option("I,J", "Decoders: ids that no prompt holds and no model gives.")
    ] = None,
    smaller_draft: Annotated[
        bool, Option("--smaller-draft", help="Decoders: also try a draft that lacks some tokens.")
    ] = False,
    settings: Annotated[
        str | None, option("A,B", "Decoders that name `requests`: the settings that they support.")
    ] = None,
    greedy: Annotated[bool, Option("--greedy", help="Verifiers: judge against argmax.")] = False,
    unbatched: Annotated[
        bool, Option("--unbatched", help="Verifiers: pass one row, with no batch dimension.")
    ] = False,
    children: Annotated[
        str | None, option("HOW", "Tree verifiers: how the children of a node are drawn.")
    ] = None,
    against: Annotated[
        str | None, option(_ADDRESS, "Rank functions: a second one that must agree.")
    ] = None,
    timeout: Annotated[
        float | None, option("SECONDS", "The longest that one call, or one request, may take.")
    ] = None,
    workers: Annotated[
        int | None,
        option("N", "Worker processes: by default one for each core. 0 runs it in this process."),
    ] = None,
    serve: Annotated[
        str | None, option("COMMAND", "Start a server with this; it names {port} and {target}.")
    ] = None,
    probe: Annotated[Path | None, option("DIR", "Servers: the probe that it holds.")] = None,
    family: Annotated[
        str | None,
        option("F", "With --serve: attention (the default), window, hybrid, moe, eagle3."),
    ] = None,
    max_tokens: Annotated[
        int | None, option("N", "Servers: the size of the whole suite, in tokens drawn.")
    ] = None,
    max_context: Annotated[
        int | None, option("N", "Servers: the longest sequence to send.")
    ] = None,
    concurrency: Annotated[
        int | None, option("N", "Servers: the most requests in flight at once.")
    ] = None,
    logit_tolerance: common.LogitTolerance = None,
    resend: common.Resend = None,
    served_model: common.ServedModel = None,
    api_key_env: common.ApiKeyEnv = None,
    start_timeout: Annotated[
        float | None, option("SECONDS", "With --serve: how long it may take to start; 600.")
    ] = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
    verbose: common.Verbose = False,
    device: Device = "auto",
    seed: Seed = 0,
    alpha: Alpha = 1e-6,
    strict: Strict = False,
) -> None:
    """Check a decoder, verifier, sampler or rank function, or an engine's server.

    The kind of function follows from the names of its parameters. A server holds a probe: give
    its URL and --probe, or let --serve write the probe and start the server.
    """
    given = as_keywords(
        locals(), "subject", "list_scenarios", "unbatched", "greedy", "smaller_draft", "fail_fast"
    )
    given |= {"greedy": True} if greedy else {}
    given |= {"smaller_draft": True} if smaller_draft else {}
    given |= {"fail_fast": True} if fail_fast else {}
    given |= {"batched": False} if unbatched else {}
    if subject is None and serve is None:
        raise UsageError(f"give {_ADDRESS}, a server's URL, or --serve COMMAND")
    if subject is None or "://" in subject or serve is not None:
        outcome = _of_server(subject, given, list_scenarios)
    else:
        outcome = _of_function(subject, given, list_scenarios)
    if isinstance(outcome, list):
        emit("".join(f"{label}\n" for label in outcome))
    else:
        finish(outcome, context.params)


def _of_function(address: str, given: dict[str, Any], labels: bool) -> "Report | list[str]":
    if misplaced := [name for name in _FOR_SERVERS if name in given]:
        raise UsageError(f"{_flag(misplaced[0])} is for a server, whose URL starts with http://")
    from losscheck.checks import kinds

    if labels:
        return kinds.labels_of(kinds.plan_file(address, given))
    with progress() as track:
        return kinds.check_file(address, progress=track, **given)


def _of_server(url: str | None, given: dict[str, Any], labels: bool) -> "Report | list[str]":
    from losscheck.checks.server import check_server
    from losscheck.checks.server.options import KEYWORDS, ServerCheckOptions

    if given["device"] == "auto":
        del given["device"]
    if misplaced := sorted(given.keys() - KEYWORDS):
        raise UsageError(f"{_flag(misplaced[0])} is for a function, not for a server")
    if labels:
        return ServerCheckOptions(url=url, **given).labels()
    with progress() as track:
        return check_server(url, progress=track, **given)


def _flag(keyword: str) -> str:
    return "--unbatched" if keyword == "batched" else f"--{keyword.replace('_', '-')}"
