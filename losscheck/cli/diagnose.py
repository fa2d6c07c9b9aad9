"""`losscheck diagnose`: find where two greedy outputs part, and say why."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from losscheck.cli.common import Alpha, Device, Html, Json, Seed, Strict, finish, option, progress
from losscheck.cli.replay import with_replay
from losscheck.errors import UsageError

_NOT_REPLAYED = ("save_baseline", "save_candidate", "resume")


def diagnose(
    context: typer.Context,
    prompt: Annotated[list[str] | None, option("TEXT", "A prompt. Repeatable.")] = None,
    prompts: Annotated[Path | None, option("FILE", "Prompts, one a line.")] = None,
    baseline: Annotated[str | None, option("SOURCE", "One side; plain by default.")] = None,
    candidate: Annotated[str | None, option("SOURCE", "The other; reference by default.")] = None,
    model: Annotated[str | None, option("M", "The target: a hub name or a folder.")] = None,
    draft: Annotated[str | None, option("D", "The draft: a hub name or a folder.")] = None,
    dtype: Annotated[
        str | None, option("T,...", "The subjects' precision: float32, float16 or bfloat16.")
    ] = None,
    logit_tolerance: Annotated[
        float | None, option("X", "For quantised engines: the gap to allow, in nats.")
    ] = None,
    batch_sizes: Annotated[str, option("N,...", "Run the candidate in batches of these.")] = "1",
    max_new_tokens: Annotated[
        int | None, option("N", "The length of each output; 64 by default.")
    ] = None,
    num_draft_tokens: Annotated[int, option("K", "The length of each draft.")] = 4,
    chat: Annotated[bool, Option("--chat", help="Make each prompt a user's message.")] = False,
    explain: Annotated[
        int, option("N", "Reproduce this many harmless flips by dtype and shape.")
    ] = 1,
    layers: Annotated[
        bool, Option("--layers", help="Name the first layer where decode and prefill part.")
    ] = False,
    save_baseline: Annotated[Path | None, option("FILE", "Save it as a transcript.")] = None,
    save_candidate: Annotated[Path | None, option("FILE", "Save it as a transcript.")] = None,
    record_only: Annotated[
        bool, Option("--record-only", help="Run only the side that is saved, to judge it later.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the saved transcripts.")] = False,
    control: Annotated[
        str | None, option("SOURCE", "With no model: a second run of the baseline.")
    ] = None,
    concurrency: Annotated[str, option("N,...", "Servers: requests in flight at once.")] = "1",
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
    """Find where two greedy outputs part, and say why: tie, rounding, fault or unknown.

    A SOURCE is a file of saved output, a server's URL, FILE.py:FUNCTION, or one of plain,
    reference, transformers-assisted and transformers-lookup.
    """
    if not (prompt or prompts or baseline or candidate or model):
        raise UsageError("give --prompt TEXT, --prompts FILE, or --baseline and --candidate")

    from losscheck.diagnosis import run
    from losscheck.diagnosis.plan import DiagnoseOptions
    from losscheck.judges.options import Options
    from losscheck.models.devices import resolve_dtype
    from losscheck.subjects.prompts import read_prompts
    from losscheck.subjects.server import ServerOptions

    plan = DiagnoseOptions(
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
    finish(with_replay(report, context, _NOT_REPLAYED), json, html)


def _numbers(flag: str, listed: str) -> list[int]:
    try:
        return list(dict.fromkeys(int(number) for number in listed.split(",")))
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers and commas, not {listed!r}") from None
