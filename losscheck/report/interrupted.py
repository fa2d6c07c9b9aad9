"""Ctrl-C, with what was found until then."""

from losscheck.report.data import Finding, Report


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt whose `report` holds the findings so far. It is never a pass."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        finding = Finding(
            check="greedy" if report.kind == "diagnose" else "distribution",
            scenario="interrupted",
            verdict="inconclusive",
            message="The run was interrupted. This report holds only what was judged until then.",
        )
        self.report = report.model_copy(update={"findings": [*report.findings, finding]})
