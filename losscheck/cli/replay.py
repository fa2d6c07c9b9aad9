"""The command that repeats a run, for its failures to show."""

import shlex
from collections.abc import Collection
from typing import TYPE_CHECKING

import typer

from losscheck.cli.common import OUTPUTS

if TYPE_CHECKING:
    from losscheck.report import Report


def with_replay(report: "Report", context: typer.Context, leave_out: Collection[str]) -> "Report":
    """Give each failure the command that was run, without its output files or any key."""
    from losscheck.subjects.urls import is_url, public_url

    words = ["losscheck", context.info_name or ""]
    for parameter in context.command.params:
        given = context.params.get(parameter.name or "")
        if parameter.name in (*OUTPUTS, "verbose", *leave_out) or given in (
            None,
            parameter.default,
        ):
            continue
        flag = parameter.opts[:1] if parameter.param_type_name == "option" else []
        if given is False:
            words += parameter.secondary_opts[:1]
            continue
        for value in given if isinstance(given, list | tuple) else [given]:
            hides_a_key = parameter.metavar == "SOURCE" and is_url(value)
            shown = [] if value is True else [public_url(value) if hides_a_key else str(value)]
            words += [*flag, *shown]
    findings = [
        one.model_copy(update={"replay": one.replay or shlex.join(words)})
        if one.verdict == "fail"
        else one
        for one in report.findings
    ]
    return report.model_copy(update={"findings": findings})
