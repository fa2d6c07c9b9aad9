"""The `losscheck` command: its subcommands, and how an error ends one."""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from losscheck import __version__
from losscheck.cli.audit import audit
from losscheck.cli.check import check
from losscheck.cli.common import OUTPUTS, STDOUT, reserved_stdout, show
from losscheck.cli.diagnose import diagnose
from losscheck.cli.outputs import anchored, check_outputs
from losscheck.cli.probe import probe
from losscheck.cli.report import report
from losscheck.errors import SubjectError, UsageError
from losscheck.files import write_atomically

_OUTPUT_FLAGS = [f"--{name}" for name in OUTPUTS]
_INTERRUPTED = 130  # as a shell reports Ctrl-C


class _Group(TyperGroup):
    """The parser's errors quote what they refuse, and that may be a URL with its password."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # the home of those errors differs between releases of typer
            if isinstance(message := vars(error).get("message"), str):
                from losscheck.subjects.redaction import without_credentials

                vars(error)["message"] = without_credentials(message)
            raise


class _Command(TyperCommand):
    """Exit codes 0, 1 and 3 are verdicts, so nothing but a report may produce them."""

    def invoke(self, ctx: Any) -> Any:
        junit = None  # known once it is safe to write
        try:
            values = {parameter.opts[0]: ctx.params[parameter.name] for parameter in self.params}
            outputs = {flag: values.pop(flag, None) for flag in _OUTPUT_FLAGS}
            named = {flag: Path(path) for flag, path in outputs.items() if path is not None}
            check_outputs(named, values.values())
            ctx.params |= {flag.removeprefix("--"): anchored(path) for flag, path in named.items()}
            junit = ctx.params.get("junit")
            with reserved_stdout():
                return self._showing_what_is_interrupted(ctx)
        except (typer.Exit, typer.BadParameter):
            raise
        except KeyboardInterrupt:
            _stop("interrupted", _INTERRUPTED)
        except (UsageError, SubjectError) as error:
            _stop(str(error), junit=junit)
        except BaseException as error:  # a subject may even call sys.exit(0)
            summary = " ".join(str(error).split())[:500]
            _stop(
                f"unexpected {type(error).__name__}: {summary} "
                "(set LOSSCHECK_TRACEBACK=1 to see where)",
                junit=junit,
            )

    def _showing_what_is_interrupted(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            if so_far := getattr(interrupt, "report", None):
                show(so_far, ctx.params)
            raise


def _stop(message: str, code: int = 2, junit: Path | None = None) -> NoReturn:
    from losscheck.report import printable
    from losscheck.subjects.redaction import without_credentials

    if os.environ.get("LOSSCHECK_TRACEBACK", "0") not in ("", "0"):
        typer.echo(printable(without_credentials(traceback.format_exc())), err=True)
    typer.echo(f"error: {printable(without_credentials(message))}", err=True)
    if junit:
        _save_as_junit(without_credentials(message), junit)
    raise typer.Exit(code)


def _save_as_junit(message: str, path: Path) -> None:
    """With no file, or the last run's, a CI system would show nothing wrong."""
    from losscheck.render import to_junit
    from losscheck.report import Finding, Report

    finding = Finding(check="run", verdict="error", message=message)
    text = to_junit(Report(kind="run", subject="losscheck", findings=[finding]))
    if path == STDOUT:
        typer.echo(text, nl=False)
    else:
        with suppress(UsageError):  # the first error is the one to tell
            write_atomically(path, text)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"losscheck {__version__}")
        raise typer.Exit


app = typer.Typer(
    cls=_Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help would triple the time of `--help`
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(no_args_is_help=True)
def _losscheck(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tell whether a decoder produces what the target model would have.

    Exit codes: 0 pass, 1 fail, 2 error, 3 inconclusive.
    """


for _command in (diagnose, audit, check, probe, report):
    app.command(cls=_Command)(_command)


def main() -> None:
    # A subject's C code and child processes write to descriptor 1, as late as at exit. So that
    # descriptor leads to stderr for good, and our own output goes through a copy of it.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors) as stdout:
        os.dup2(2, 1)
        sys.stdout = stdout
        try:
            app(prog_name="losscheck")
        except SystemExit as end:
            if end.code == _INTERRUPTED:  # a plain exit waits for every thread, and unloads torch
                os._exit(_INTERRUPTED)
            raise
        finally:
            sys.stdout = sys.stderr
