"""Auditing saved output, streamed: every line is read for errors before any is judged."""

from collections.abc import Iterator
from dataclasses import dataclass

from losscheck.auditing.baseline import open_reference
from losscheck.auditing.options import AuditOptions
from losscheck.auditing.sampled import SampledAudit, batches
from losscheck.errors import UsageError
from losscheck.judges.greedy.outputs import has_prompt, output_of
from losscheck.judges.losses import is_greedy, judgeable
from losscheck.judges.results import Results
from losscheck.report import Finding
from losscheck.report.coverage import MOST_LOST
from losscheck.serving.observed import note_speculation
from losscheck.subjects.source import Source
from losscheck.subjects.sources import Saved
from losscheck.subjects.speculation import told_of_drafts
from losscheck.transcript import Generation
from losscheck.transcript.stated import describe_unapplied, unapplied

BATCH_TOKENS = 1024

# It keeps the other lines' numbers. The request decides what is set aside, so no draw is lost.
_SET_ASIDE = Generation(failure="set aside", refused="a setting", settings={"temperature": 0})


@dataclass(frozen=True)
class Lines:
    """A file's generations, with what they lack taken from the options. It can be read again."""

    saved: Saved
    options: AuditOptions

    def __iter__(self) -> Iterator[Generation]:
        return (line for line, _ in self.with_unapplied())

    def as_written(self) -> Iterator[Generation]:
        """With the options' settings, and nothing else filled in or set aside."""
        options = self.options
        budget = {"max_new_tokens": options.max_new_tokens} if options.max_new_tokens else {}
        return self.saved.as_written({**options.settings, **budget})

    def with_unapplied(self) -> Iterator[tuple[Generation, list[str]]]:
        """Each line, and its settings that cannot be applied. With any, a blank takes its place."""
        for index, line in enumerate(self.as_written()):
            if line.failure:
                yield line, []
            elif names := unapplied(line):
                yield _SET_ASIDE, names
            else:
                yield self.saved.complete(self._filled(index, line)), []

    def _filled(self, index: int, line: Generation) -> Generation:
        options = self.options
        fields: dict[str, object] = {}
        text = line.prompt
        if options.prompts and not has_prompt(line):
            if 1 < len(options.prompts) <= index:
                raise UsageError(f"{self.saved.name} has more generations than there are prompts")
            fields["prompt"] = text = options.prompts[index % len(options.prompts)]
        if options.chat and text is not None and line.messages is None:
            fields["messages"] = [{"role": "user", "content": text}]
        return line.model_copy(update=fields)


@dataclass
class MaskCounts:
    lines: int = 0
    empty: int = 0  # lines that are masked whole
    tokens: int = 0  # those masked

    def add(self, line: Generation) -> None:
        self.lines += 1
        self.empty += line.masked and not any(line.mask or ())
        self.tokens += (line.mask or []).count(0)

    def notes(self, name: str) -> list[str]:
        if self.lines and self.empty == self.lines:
            raise UsageError(f"the mask leaves no token to judge in {name}: 1 marks a sampled one")
        whole = f", and {self.empty:,} outputs have no other" if self.empty else ""
        note = (
            f"{self.tokens:,} masked tokens were read only as context{whole}. An output that has "
            "any is not checked for where it stops."
        )
        return [note] if self.tokens else []


def audit_saved(
    lines: Lines, baseline: Source | Saved | None, options: AuditOptions, results: Results
) -> None:
    sample = take_stock(lines, options, results)
    reference = None
    if baseline and sample and not options.target:
        reference = open_reference(baseline, judgeable(sample), options, results)
    if all(line.failure or (is_greedy(line) and not _reports_values(line)) for line in lines):
        return  # without loading a second copy of the model
    sampled, judged = SampledAudit(options, reference), 0
    try:
        for batch in batches(lines, max(BATCH_TOKENS, sampled.judge.least_batch)):
            sampled.add(batch)
            judged += len(batch)
            options.progress("Judging generations", judged, None)
            if sampled.proven:
                note = f"Judging stopped at the proof, after {judged:,} generations."
                results.notes.append(note)
                break
    except KeyboardInterrupt:  # for the report so far
        sampled.conclude(results)
        raise
    sampled.conclude(results)
    if names := lines.saved.unknown_defaults:
        results.findings[:] = [_doubted(finding, names) for finding in results.findings]


def _doubted(finding: Finding, left_out: set[str]) -> Finding:
    if finding.verdict != "fail" or finding.check not in ("distribution", "support"):
        return finding
    message = (
        f"{finding.message} But the requests leave out {', '.join(sorted(left_out))}, which this "
        "engine takes from the model's generation config. Give --model, or state them with --set."
    )
    return finding.model_copy(update={"verdict": "inconclusive", "message": message, "cause": None})


def _reports_values(line: Generation) -> bool:
    values = line.logprobs or line.top_logprobs or line.ranks or line.prompt_logprobs
    return bool(values or line.mismatch)


def take_stock(lines: Lines, options: AuditOptions, results: Results) -> Generation | None:
    """Refuse what cannot be judged, note what the file says of itself, and find a sampled line."""
    sample, failure, outputs, aside, masks = None, None, 0, 0, MaskCounts()
    kinds: dict[tuple[bool, bool, bool], Generation] = {}  # one line of each is enough
    unknown: set[str] = set()
    for index, (line, names) in enumerate(lines.with_unapplied()):
        unknown.update(names)
        aside += bool(names)
        failure = failure or line.failure
        if line.failure:
            continue
        if options.target:
            output_of(index, line, options.target, lines.saved.name)
        outputs += 1
        masks.add(line)
        sample = sample or (line if line.settings.get("temperature") else None)
        kinds[line.settings.get("temperature") == 0, line.drafted is None, not line.drafted] = line
    if not outputs + aside:
        raise UsageError(f"{lines.saved.name} holds only failed requests, such as: {failure}")
    results.notes += lines.saved.notes() + masks.notes(lines.saved.name)
    if aside:
        message = describe_unapplied(unknown, aside, outputs + aside)
        results.notes.append(message)
        if aside > MOST_LOST * (outputs + aside):
            results.add("distribution", "inconclusive", message, scenario="settings")
    if (drafted := told_of_drafts(kinds.values())) is not None:
        note_speculation(drafted, results)
    return sample
