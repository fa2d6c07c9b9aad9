"""One saved transcript, audited by several processes."""

import hashlib
import time
from typing import Any

from losscheck.auditing.coverage import count_lines
from losscheck.auditing.files import BATCH_TOKENS, Lines, take_stock
from losscheck.auditing.options import SHARES, AuditOptions
from losscheck.auditing.run import judge_whole_outputs, report_of, with_fitted_model
from losscheck.auditing.sampled import SampledAudit, batches
from losscheck.auditing.trainer import audit_columns
from losscheck.errors import UsageError
from losscheck.judges.judge import merge, merged_notes
from losscheck.judges.losses import Parts, allow_for_losses
from losscheck.judges.options import require_alike
from losscheck.judges.results import Results
from losscheck.report import Finding, Report
from losscheck.report.coverage import Coverage
from losscheck.subjects.sources import Saved


def audit_shard(path: str, *, shard: tuple[int, int], **keywords: Any) -> dict[str, Any]:
    """Score the lines of shard i of n. Shard 0 also runs the checks on whole outputs."""
    started, options, results = time.perf_counter(), AuditOptions.from_keywords(keywords), Results()
    if options.baseline:
        raise UsageError("an audit in shards takes no baseline")
    saved = Saved(str(path), options.target, keep_failures=True, names=options.field)
    lines = Lines(saved, options)
    options = with_fitted_model(lines.saved, options, results)
    take_stock(lines, options, results)
    sampled, digest = SampledAudit(options, shard=shard), hashlib.sha256()
    for batch in batches(lines, max(BATCH_TOKENS, sampled.judge.least_batch) * shard[1]):
        sampled.add(batch)
        for line in batch:
            digest.update(repr(line).encode(errors="backslashreplace"))
    if shard[0] == 0:
        audit_columns(lines, options, results, more=True)
        judge_whole_outputs(lines, lines, None, options, results)
        count_lines(lines, results)
    return {
        "judge": sampled.judge.partial(),
        "transcript": digest.hexdigest(),
        "losses": sampled.whole.losses,
        "subject": str(path),
        "options": options.described(),
        "strict": options.strict,
        "seconds": time.perf_counter() - started,
        "findings": [finding.model_dump() for finding in results.findings],
        "coverage": [each.model_dump() for each in results.coverage],
        "notes": results.notes,
        "untested": results.untested,
    }


def merge_audit(parts: Parts) -> Report:
    """The report on the whole transcript, from each shard's result, in any order."""
    judged = [part["judge"] for part in parts]
    require_alike([{"transcript": part["transcript"], **part["options"]} for part in parts])
    findings = merge(judged)
    first = next(part for part in parts if part["judge"]["shard"][0] == 0)
    results = Results(
        findings=[Finding.model_validate(finding) for finding in first["findings"]],
        notes=[*first["notes"], *merged_notes(judged)],
        untested=list(first["untested"]),
        coverage=[Coverage.model_validate(each) for each in first["coverage"]],
    )
    alpha = first["options"]["alpha"] * SHARES["tokens after losses"]
    allow_for_losses(findings, judged, first["losses"], alpha, results)
    seconds = sum(part["seconds"] for part in parts)
    return report_of(
        results, first["subject"], options=first["options"], strict=first["strict"], seconds=seconds
    )
