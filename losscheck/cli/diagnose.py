"""`losscheck diagnose`: find where two greedy outputs part, and say why."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from losscheck.cli import common as flags
from losscheck.cli.common import as_keywords, finish, option, progress
from losscheck.cli.replay import with_replay
from losscheck.errors import UsageError

_NOT_REPLAYED = ("save_baseline", "save_candidate", "resume")


def diagnose(
    context: typer.Context,
    prompt: flags.Prompt = None,
    prompts: flags.Prompts = None,
    baseline: Annotated[str | None, option("SOURCE", "One side; plain by default.")] = None,
    candidate: Annotated[str | None, option("SOURCE", "The other; reference by default.")] = None,
    model: flags.Model = None,
    draft: flags.Draft = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    max_memory: flags.MaxMemory = None,
    dtype: Annotated[
        str | None, option("T,...", "The subjects' precision: float32, float16 or bfloat16.")
    ] = None,
    logit_tolerance: flags.LogitTolerance = None,
    batch_sizes: Annotated[str, option("N,...", "Run the candidate in batches of these.")] = "1",
    max_new_tokens: Annotated[
        int | None, option("N", "The length of each output; 64 by default.")
    ] = None,
    num_draft_tokens: Annotated[int, option("K", "The length of each draft.")] = 4,
    chat: flags.Chat = False,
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
    resume: flags.Resume = False,
    control: Annotated[
        str | None, option("SOURCE", "With no model: a second run of the baseline.")
    ] = None,
    concurrency: Annotated[str, option("N,...", "Servers: requests in flight at once.")] = "1",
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
    """Find where two greedy outputs part, and say why: tie, rounding, fault or unknown.

    A SOURCE is a file of saved output, a server's URL, FILE.py:FUNCTION, or one of plain,
    reference, transformers-assisted and transformers-lookup.
    """
    keywords = as_keywords(locals())
    if not (prompt or prompts or baseline or candidate or model):
        raise UsageError("give --prompt TEXT, --prompts FILE, or --baseline and --candidate")

    from losscheck.diagnosis.command import diagnose as run

    with progress() as track:
        report = run(**keywords, progress=track)
    shown = context.params | {"verbose": verbose or layers or explain > 1}  # these ask for tables
    finish(with_replay(report, context, _NOT_REPLAYED), shown)
