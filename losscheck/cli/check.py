"""`losscheck check`: check a function, whose kind follows from its parameters."""

from typing import Annotated, Any

import typer
from typer import Option

from losscheck.cli.common import (
    Alpha,
    Device,
    Html,
    Json,
    Junit,
    Seed,
    Strict,
    emit,
    finish,
    option,
    progress,
)

_ADDRESS = "FILE.py:FUNCTION"


def check(
    subject: Annotated[str, typer.Argument(metavar=_ADDRESS, show_default=False)],
    only: Annotated[
        list[str] | None, option("NAME", "Run only this check, or check[scenario]. Repeatable.")
    ] = None,
    skip: Annotated[
        list[str] | None, option("NAME", "Leave out this check, or check[scenario]. Repeatable.")
    ] = None,
    list_scenarios: Annotated[
        bool, Option("--list", help="Print the scenarios, as values for --only, and run none.")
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
        float | None, option("SECONDS", "The longest that one call of the function may take.")
    ] = None,
    workers: Annotated[
        int | None,
        option("N", "Worker processes: by default one for each core. 0 runs it in this process."),
    ] = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
    device: Device = "auto",
    seed: Seed = 0,
    alpha: Alpha = 1e-6,
    strict: Strict = False,
) -> None:
    """Check a decoder, verifier, sampler or rank function.

    The kind of subject follows from the names of its parameters.
    """
    with progress() as track:
        flags: dict[str, Any] = {
            "only": only or None,
            "skip": skip or None,
            "method": method,
            "dtype": dtype,
            "tolerance": tolerance,
            "resolution": resolution,
            "max_samples": max_samples,
            "order": order,
            "baseline": baseline,
            "greedy": greedy or None,
            "batched": False if unbatched else None,
            "children": children,
            "against": against,
            "timeout": timeout,
            "workers": workers,
        }
        given = {name: value for name, value in flags.items() if value is not None}

        from losscheck.checks import kinds

        given |= {"device": device, "seed": seed, "alpha": alpha, "strict": strict}
        report = None if list_scenarios else kinds.check_file(subject, progress=track, **given)
    if report is None:
        emit("".join(f"{label}\n" for label in kinds.labels_of(kinds.plan_file(subject, given))))
    else:
        finish(report, json, html, junit)
