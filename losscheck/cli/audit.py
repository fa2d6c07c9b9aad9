"""`losscheck audit`: judge a server's or a file's tokens and logprobs."""

import json as json_format
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from losscheck.cli import common as flags
from losscheck.cli.common import as_keywords, finish, option, progress
from losscheck.cli.replay import with_replay
from losscheck.errors import UsageError


def audit(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", show_default=False)],
    model: flags.Model = None,
    draft: flags.Draft = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    max_memory: flags.MaxMemory = None,
    dtype: Annotated[
        str | None, option("T", "The subject's precision: float32, float16 or bfloat16.")
    ] = None,
    logit_tolerance: flags.LogitTolerance = None,
    convention: Annotated[
        str, option("NAME", "Require raw, tempered or processed logprobs.")
    ] = "auto",
    baseline: Annotated[
        str | None, option("SOURCE", "The same engine with speculation off.")
    ] = None,
    prompt: flags.Prompt = None,
    prompts: flags.Prompts = None,
    chat: flags.Chat = False,
    field: Annotated[
        list[str] | None,
        option("OURS=THEIRS", "Files: the name of a field in this file. Repeatable."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        option("NAME=VALUE", "A setting to send, or one that a file omits. Repeatable.", "--set"),
    ] = None,
    max_new_tokens: Annotated[
        int | None, option("N", "The length of each output; 48 by default.")
    ] = None,
    max_tokens: Annotated[int | None, option("N", "The most tokens to draw in all.")] = None,
    fill_budget: Annotated[
        bool, Option("--fill-budget", help="Draw them all, also once the verdict is settled.")
    ] = False,
    max_context: Annotated[
        int | None, option("N", "Servers: the longest sequence to send; 8,192 by default.")
    ] = None,
    stress: Annotated[
        bool,
        Option("--stress/--no-stress", help="Servers: also send heavy traffic."),
    ] = True,
    resolution: flags.Resolution = None,
    record: Annotated[Path | None, option("FILE", "Save generations as they arrive.")] = None,
    resume: flags.Resume = False,
    resend: flags.Resend = None,
    concurrency: Annotated[
        int | None, option("N", "Servers: the most requests in flight at once.")
    ] = None,
    served_model: flags.ServedModel = None,
    api_key_env: flags.ApiKeyEnv = None,
    timeout: flags.Timeout = 120.0,
    json: flags.Json = None,
    html: flags.Html = None,
    junit: flags.Junit = None,
    verbose: flags.Verbose = False,
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    alpha: flags.Alpha = 1e-6,
    strict: flags.Strict = False,
) -> None:
    """Judge whether tokens were drawn from the model, and whether their logprobs are right.

    A SOURCE is a file of saved output, a server's URL, FILE.py:FUNCTION, or one of plain,
    reference, transformers-assisted and transformers-lookup.
    """
    keywords = as_keywords(locals(), "record")
    keywords["settings"] = _settings(settings or ())

    from losscheck.auditing import audit as run
    from losscheck.subjects.urls import is_url

    with _kept_if_cut_short(record, is_url(source) and not resume) as path, progress() as track:
        report = run(**keywords, record=path, progress=track)
        if path and not record and report.verdict != "error":
            path.unlink(missing_ok=True)
    finish(with_replay(report, context, leave_out=("record", "resume")), context.params)


@contextmanager
def _kept_if_cut_short(record: Path | None, needed: bool) -> Iterator[Path | None]:
    """The file to record in. A server's tokens are dear, so they are recorded even unasked."""
    if record or not needed:
        yield record
        return
    path = Path(tempfile.mkdtemp(prefix="losscheck-")) / "audit.jsonl"
    try:
        yield path
    finally:
        if path.exists():
            flags = shlex.join(["--record", str(path), "--resume"])
            typer.echo(f"The generations so far are kept. To go on, add: {flags}", err=True)
        else:
            shutil.rmtree(path.parent, ignore_errors=True)


def _settings(pairs: Sequence[str]) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise UsageError(f"--set takes NAME=VALUE, not {pair!r}")
        try:
            value = json_format.loads(text)
        except (ValueError, RecursionError):
            value = float(text) if text.lstrip("-").replace(".", "", 1).isdecimal() else text
        values[name.strip().replace("-", "_")] = value
    return values
