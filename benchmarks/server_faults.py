"""Every planted fault of a server: whether `check` and `audit` catch it.

With `--triggers`, each fail's trigger is sought too, which takes about four times as long.
"""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import losscheck
from benchmarks.common import table, write_report
from losscheck.auditing import stress
from losscheck.faults.servers import SERVER_FAULTS, ServerFault
from losscheck.probes import Probe, write_probe
from losscheck.report import Finding, Report
from losscheck.serving import running

METHOD = """\
Each fault overrides one step of the reference engine, which serves a probe with its draft in
float32. `check` sends only the scenario that must catch the fault, at its default size. `audit`
runs at its defaults, with the probe's target as its model, and stops at its first fail. It sends
no grammar. The faults are our own, so this is a regression suite."""


def found(report: Report, verdict: str) -> list[Finding]:
    return [each for each in report.findings if each.verdict == verdict]


def told(report: Report, fault: ServerFault) -> str:
    if not (findings := found(report, fault.verdict)):
        return f"**missed** ({report.verdict})"
    triggers = next(filter(None, (each.details.get("triggers") for each in findings)), [])
    return "; ".join([f"{fault.verdict}: `{findings[0].label}`", *(f"only {t}" for t in triggers)])


def measure(fault: ServerFault, probe: Probe) -> list[str]:
    with fault.serve(probe) as url:
        checked = losscheck.check_server(url, probe=probe.directory, only=fault.caught_by)
    with fault.serve(probe) as url:
        audited = losscheck.audit(url, model=probe.copies())
    return [told(checked, fault), told(audited, fault)]


def main() -> None:
    rows, searching = [], "--triggers" in sys.argv
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch("tempfile.tempdir", folder))
        for module in () if searching else (running, stress):
            stack.enter_context(mock.patch.object(module, "explain_fails"))
        for name, fault in SERVER_FAULTS.items():
            probe = write_probe(Path(folder, name), fault.family)
            rows.append([f"`{name}`", fault.mechanism, *measure(fault, probe)])
            print(rows[-1], file=sys.stderr, flush=True)
    checked, audited = (sum("missed" not in row[column] for row in rows) for column in (2, 3))
    write_report(
        "server-faults",
        "Planted faults of servers",
        METHOD,
        f"Of {len(rows)} faults, `check` caught {checked} and `audit` {audited}.",
        table(["Fault", "Mechanism", "check", "audit"], rows),
        command="python -m benchmarks.server_faults" + " --triggers" * searching,
    )


if __name__ == "__main__":
    main()
