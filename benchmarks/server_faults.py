"""Every planted fault of a server: whether `check` and `audit` catch it, and with what trigger."""

import sys
import tempfile
import time
from pathlib import Path

import losscheck
from benchmarks.common import table, write_report
from losscheck.faults.servers import SERVER_FAULTS, ServerFault
from losscheck.probes import Probe, write_probe
from losscheck.report import Finding, Report

METHOD = """\
Each fault overrides one step of the reference engine, which serves a probe with its draft in
float32. `check` sends only the scenario that must catch the fault, at its default size. Its saved
trigger is then sent with `--resend` to a newly started engine. `audit` runs at its defaults, with
the probe's target as its model, and stops at its first fail. It sends no grammar."""


def found(report: Report, verdict: str) -> list[Finding]:
    return [each for each in report.findings if each.verdict == verdict]


def triggers(findings: list[Finding]) -> str:
    return "; ".join(next(filter(None, (each.details.get("triggers") for each in findings)), []))


def by_check(fault: ServerFault, probe: Probe) -> list[str]:
    with fault.serve(probe) as url:
        report = losscheck.check_server(url, probe=probe.directory, only=fault.caught_by)
    if not (findings := found(report, fault.verdict)):
        return [f"**missed** ({report.verdict})", "", ""]
    named, again = triggers(findings), ""
    if named != "; ".join(fault.triggers):
        named += " **(not as expected)**"
    if path := findings[0].details.get("resend"):
        with fault.serve(probe) as url:
            again = losscheck.check_server(url, probe=probe.directory, resend=path).verdict
        Path(path).unlink()
    return [f"{fault.verdict}: `{findings[0].label}`", named, again]


def by_audit(fault: ServerFault, probe: Probe) -> list[str]:
    with fault.serve(probe) as url:
        report = losscheck.audit(url, model=probe.paths["target"])
    if not (findings := found(report, fault.verdict)):
        return [f"**missed** ({report.verdict})", ""]
    return [f"{fault.verdict}: `{findings[0].label}`", triggers(findings)]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, fault in SERVER_FAULTS.items():
            started, probe = time.process_time(), write_probe(Path(folder, name), fault.family)
            row = [f"`{name}`", fault.mechanism, *by_check(fault, probe), *by_audit(fault, probe)]
            rows.append([*row, f"{time.process_time() - started:.0f}"])
            print(rows[-1], file=sys.stderr)
    report(rows)


def report(rows: list[list[str]]) -> None:
    checked, audited = (sum("missed" not in row[column] for row in rows) for column in (2, 5))
    columns = [
        "Fault",
        "Mechanism",
        "check",
        "Shows only",
        "Resent",
        "audit",
        "Shows only",
        "CPU s",
    ]
    summary = f"Of {len(rows)} faults, `check` caught {checked} and `audit` {audited}."
    write_report(
        "server-faults", "Planted faults of servers", METHOD, summary, table(columns, rows)
    )


if __name__ == "__main__":
    main()
