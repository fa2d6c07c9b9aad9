"""`losscheck diagnose`: find where two greedy outputs part, and say why."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from losscheck.cli.common import Alpha, Device, Html, Json, Seed, Strict, finish, progress
from losscheck.errors import UsageError

if TYPE_CHECKING:
    from losscheck.report import Report

_NOT_REPLAYED = ("json", "html", "save_baseline", "save_candidate", "resume")


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


def diagnose(
    context: typer.Context,
    prompt: Annotated[list[str] | None, _option("TEXT", "A prompt. Repeatable.")] = None,
    prompts: Annotated[Path | None, _option("FILE", "Prompts, one a line.")] = None,
    baseline: Annotated[str | None, _option("SOURCE", "One side; plain by default.")] = None,
    candidate: Annotated[str | None, _option("SOURCE", "The other; reference by default.")] = None,
    model: Annotated[str | None, _option("M", "The target: a hub name or a folder.")] = None,
    draft: Annotated[str | None, _option("D", "The draft: a hub name or a folder.")] = None,
    dtype: Annotated[
        str | None, _option("T,...", "The subjects' precision: float32, float16 or bfloat16.")
    ] = None,
    logit_tolerance: Annotated[
        float | None, _option("X", "For quantised engines: the gap to allow, in nats.")
    ] = None,
    batch_sizes: Annotated[str, _option("N,...", "Run the candidate in batches of these.")] = "1",
    max_new_tokens: Annotated[
        int | None, _option("N", "The length of each output; 64 by default.")
    ] = None,
    num_draft_tokens: Annotated[int, _option("K", "The length of each draft.")] = 4,
    chat: Annotated[bool, Option("--chat", help="Make each prompt a user's message.")] = False,
    explain: Annotated[
        int, _option("N", "Reproduce this many innocent flips by dtype and shape.")
    ] = 1,
    layers: Annotated[
        bool, Option("--layers", help="Name the first layer where decode and prefill part.")
    ] = False,
    save_baseline: Annotated[Path | None, _option("FILE", "Save it as a transcript.")] = None,
    save_candidate: Annotated[Path | None, _option("FILE", "Save it as a transcript.")] = None,
    record_only: Annotated[
        bool, Option("--record-only", help="Run only the side that is saved, to judge it later.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the saved transcripts.")] = False,
    control: Annotated[
        str | None, _option("SOURCE", "With no model: a second run of the baseline.")
    ] = None,
    concurrency: Annotated[str, _option("N,...", "Servers: requests in flight at once.")] = "1",
    served_model: Annotated[
        str | None, _option("NAME", "Servers: their name for the model.")
    ] = None,
    api_key_env: Annotated[
        str | None, _option("NAME", "Servers: the environment variable that holds the key.")
    ] = None,
    timeout: Annotated[float, _option("SECONDS", "Servers: the limit for one request.")] = 120.0,
    json: Json = None,
    html: Html = None,
    device: Device = "auto",
    seed: Seed = 0,
    alpha: Alpha = 1e-6,
    strict: Strict = False,
) -> None:
    """Find where two greedy outputs part, and say why: tie, rounding, fault or unknown.

    A SOURCE is a file of saved output, a server's URL, FILE.py:FUNCTION, or one of plain,
    reference, transformers-assisted and transformers-lookup.
    """
    if not (prompt or prompts or baseline or candidate or model):
        raise UsageError("give --prompt TEXT, --prompts FILE, or --baseline and --candidate")

    from losscheck.checks.diagnosis import run
    from losscheck.checks.diagnosis.plan import Plan
    from losscheck.checks.options import Options
    from losscheck.models.devices import resolve_dtype
    from losscheck.subjects.prompts import read_prompts
    from losscheck.subjects.server import ServerOptions

    plan = Plan(
        baseline=baseline,
        candidate=candidate,
        control=control,
        prompts=[*(prompt or ()), *(read_prompts(prompts) if prompts else ())],
        model=model,
        draft=draft,
        dtypes=[] if dtype is None else [resolve_dtype(name) for name in dtype.split(",")],
        logit_tolerance=logit_tolerance,
        batch_sizes=_numbers("--batch-sizes", batch_sizes),
        concurrency=_numbers("--concurrency", concurrency),
        max_new_tokens=max_new_tokens,
        num_draft_tokens=num_draft_tokens,
        chat=chat,
        explain=explain,
        layers=layers,
        saves=(save_baseline, save_candidate),
        resume=resume,
        record_only=record_only,
        server=ServerOptions(
            model=served_model, key_variable=api_key_env, timeout=timeout, chat=chat
        ),
        options=Options(seed=seed, alpha=alpha, device=device, strict=strict),
    )
    with progress() as track:
        report = run.diagnose(plan, track)
    finish(_with_replay(report, context), json, html)


def _numbers(flag: str, listed: str) -> list[int]:
    try:
        return list(dict.fromkeys(int(number) for number in listed.split(",")))
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers and commas, not {listed!r}") from None


def _with_replay(report: "Report", context: typer.Context) -> "Report":
    """Give each failure the command that was run, without its output files or any key."""
    from losscheck.subjects.http import is_url, public_url

    words = ["losscheck", "diagnose"]
    for parameter in context.command.params:
        given = context.params.get(parameter.name or "")
        if parameter.name in _NOT_REPLAYED or given in (None, parameter.default):
            continue
        for value in given if isinstance(given, list | tuple) else [given]:
            hides_a_key = parameter.metavar == "SOURCE" and is_url(value)
            shown = [] if value is True else [public_url(value) if hides_a_key else str(value)]
            words += [parameter.opts[0], *shown]
    findings = [
        one.model_copy(update={"replay": shlex.join(words)}) if one.verdict == "fail" else one
        for one in report.findings
    ]
    return report.model_copy(update={"findings": findings})
