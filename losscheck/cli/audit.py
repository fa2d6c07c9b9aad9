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

from losscheck.cli.common import Alpha, Device, Html, Json, Seed, Strict, finish, option, progress
from losscheck.cli.replay import with_replay
from losscheck.errors import UsageError


def audit(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", show_default=False)],
    model: Annotated[str | None, option("M", "The target: a hub name or a folder.")] = None,
    draft: Annotated[str | None, option("D", "The draft, to find its faults sooner.")] = None,
    dtype: Annotated[
        str | None, option("T", "The subject's precision: float32, float16 or bfloat16.")
    ] = None,
    logit_tolerance: Annotated[
        float | None, option("X", "For quantised engines: the error to allow, in nats.")
    ] = None,
    convention: Annotated[
        str, option("NAME", "Require raw, tempered or processed logprobs.")
    ] = "auto",
    baseline: Annotated[
        str | None, option("SOURCE", "The same engine with speculation off.")
    ] = None,
    prompt: Annotated[list[str] | None, option("TEXT", "A prompt. Repeatable.")] = None,
    prompts: Annotated[Path | None, option("FILE", "Prompts, one a line.")] = None,
    chat: Annotated[bool, Option("--chat", help="Make each prompt a user's message.")] = False,
    settings: Annotated[
        list[str] | None,
        option("NAME=VALUE", "A setting to send, or one that a file omits. Repeatable.", "--set"),
    ] = None,
    max_new_tokens: Annotated[
        int | None, option("N", "The length of each output; 48 by default.")
    ] = None,
    max_tokens: Annotated[int, option("N", "The most tokens to draw in all.")] = 8000,
    fill_budget: Annotated[
        bool, Option("--fill-budget", help="Draw them all, also once the verdict is settled.")
    ] = False,
    resolution: Annotated[
        float | None, option("TV", "The total variation that a pass must rule out.")
    ] = None,
    record: Annotated[Path | None, option("FILE", "Save generations as they arrive.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the file in --record.")] = False,
    concurrency: Annotated[int, option("N", "Servers: requests in flight at once.")] = 4,
    served_model: Annotated[
        str | None, option("NAME", "Servers: their name for the model.")
    ] = None,
    api_key_env: Annotated[
        str | None, option("NAME", "Servers: the environment variable that holds the key.")
    ] = None,
    timeout: Annotated[float, option("SECONDS", "Servers: the limit for one request.")] = 120.0,
    json: Json = None,
    html: Html = None,
    device: Device = "auto",
    seed: Seed = 0,
    alpha: Alpha = 1e-6,
    strict: Strict = False,
) -> None:
    """Judge whether tokens were drawn from the model, and whether their logprobs are right.

    A SOURCE is a file of saved output, a server's URL, FILE.py:FUNCTION, or one of plain,
    reference, transformers-assisted and transformers-lookup.
    """
    from losscheck.auditing import audit as run
    from losscheck.subjects.http import is_url
    from losscheck.subjects.prompts import read_prompts
    from losscheck.subjects.server import ServerOptions

    server = ServerOptions(
        model=served_model, key_variable=api_key_env, concurrency=concurrency, timeout=timeout
    )
    with _kept_if_cut_short(record, is_url(source) and not resume) as path, progress() as track:
        report = run(
            source,
            model=model,
            draft=draft,
            baseline=baseline,
            dtype=dtype,
            logit_tolerance=logit_tolerance,
            convention=convention,
            prompts=[*(prompt or ()), *(read_prompts(prompts) if prompts else ())],
            chat=chat,
            settings=_settings(settings or ()),
            max_new_tokens=max_new_tokens,
            max_tokens=max_tokens,
            fill_budget=fill_budget,
            resolution=resolution,
            record=path,
            resume=resume,
            server=server,
            seed=seed,
            alpha=alpha,
            device=device,
            strict=strict,
            progress=track,
        )
        if path and not record and report.verdict != "error":
            path.unlink(missing_ok=True)
    finish(with_replay(report, context, leave_out=("record", "resume")), json, html)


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
