"""Judging a stream of generations: their distribution, support, logprobs and ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from losscheck.errors import UsageError
from losscheck.judges.logprobs import values
from losscheck.judges.logprobs.ranking import record_listed_ranks, record_model_ranks
from losscheck.judges.logprobs.structure import record_structure
from losscheck.judges.logprobs.verdicts import logprob_findings
from losscheck.judges.options import Options
from losscheck.judges.rounding import Precision
from losscheck.judges.sampled.bets import Trail, count_filtered_out, score_block
from losscheck.judges.sampled.blocks import Block, Models, scored_blocks
from losscheck.judges.sampled.config import JudgeConfig
from losscheck.judges.sampled.distributions import TargetDistributions, filters
from losscheck.judges.sampled.lines import SHARED_SEED, Line, LineFilter, listings
from losscheck.judges.sampled.listed import READINGS, score_listed, usable_width
from losscheck.judges.sampled.verdicts import History, best_candidate, sampling_findings
from losscheck.judges.totals import CandidateTotals, SampledTotals, Totals, Trust
from losscheck.models.precision import rounded_copy
from losscheck.report import Finding, Verdict, worst
from losscheck.settings import ORDERS, distinct_orders
from losscheck.transcript import Generation

PARTIAL_VERSION = 2
_CHECKS = ("distribution", "support", "logprobs", "ranks")
_BATCH_TOKENS = 1024

# An honest line n repeats an earlier one of probability under this / n^2 about once in a thousand
# transcripts, and all that follows is that repeated prefixes are left out.
_COINCIDENCE = 1e-4


class SampledJudge:
    """Takes generations as they come. Its verdict is valid whenever it is read.

    With a `target`, tokens are judged against that model, and a `draft` adds bets on faults of
    speculation. Without one, they are judged against top logprobs. For `shard=(i, n)`, give each
    of n judges every line, and `merge` their `partial()` results.
    """

    def __init__(
        self,
        *,
        target: Any = None,
        low_precision: Any = None,
        draft: Any = None,
        options: Options | None = None,
        logit_tolerance: float | None = None,
        order: str = "auto",
        convention: str = "auto",
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        options = options or Options()
        if not 0 <= shard[0] < shard[1]:
            raise UsageError(f"shard must be (i, n) with 0 <= i < n, not {shard!r}")
        orders = _candidates("order", order, ORDERS)
        self._precision = Precision.of(options.dtype, logit_tolerance)
        self._allowance = self._precision.for_sampling(
            "own logprobs" if target is None else "model"
        )
        if self._allowance.dtype is None:
            low_precision = None
        elif low_precision is None:
            low_precision = rounded_copy(target, self._allowance.dtype)
        self._models = None if target is None else Models(target, low_precision, draft)
        self._config = JudgeConfig(
            alpha=options.alpha,
            resolution=options.resolution or 0.05,
            distributions=orders if self._models else list(READINGS),
            conventions=_candidates("convention", convention, values.CONVENTIONS),
            checks=[check for check in _CHECKS if options.selects(check)],
            basis="model" if self._models else "own logprobs",
            rounding=str(self._allowance),
            low_precision=low_precision is not None,
            exact=self._allowance.exact,
            draft=draft is not None and target is not None,
        )
        self._shard = shard
        self._filter = LineFilter(by_ids=self._models is not None)
        self._totals = Totals()
        self._history: list[tuple[int, float]] = []
        self._longest_list = 0

    def add(
        self, generations: Iterable[Generation], reference: Iterable[Generation] | None = None
    ) -> None:
        """Judge more lines. `reference` has a second server's top logprobs for those tokens."""
        if reference is not None and self._models is None:
            self._use_second_server()
        others = repeat(None) if reference is None else reference
        for batch in self._batches(zip(generations, others, strict=reference is not None)):
            for line, _, _ in batch:
                self._take_stock(line)
            if self._models:
                self._score(self._models, [line for line, _, _ in batch])
            else:
                for line, lister, width in batch:
                    self._read(line, lister, width)
            self._mark()

    @property
    def tokens(self) -> int:
        """How many independent sampled tokens have been judged."""
        return self._history[-1][0] if self._history else 0

    @property
    def verdict(self) -> Verdict:
        """The verdict on the distribution and the support so far."""
        findings = sampling_findings(self._totals, self._final_config())
        return worst(finding.verdict for finding in findings)

    def findings(self) -> list[Finding]:
        return _findings(self._totals, self._final_config(), self._history)

    def notes(self) -> list[str]:
        """What the findings rest on."""
        return _notes(self._totals, self._final_config())

    def partial(self) -> dict[str, Any]:
        """Everything seen so far, ready for JSON and for `merge`."""
        return {
            "version": PARTIAL_VERSION,
            "shard": list(self._shard),
            "terms": self._final_config().model_dump(),
            "totals": self._totals.to_dict(),
        }

    def _final_config(self) -> JudgeConfig:
        seen = {"copied": self._filter.copied, "lines": self._filter.lines}
        return self._config.model_copy(update=seen)

    def _use_second_server(self) -> None:
        self._allowance = self._precision.for_sampling("second server")
        update = {"basis": "second server", "rounding": str(self._allowance)}
        self._config = self._config.model_copy(update=update)

    def _batches(
        self, pairs: Iterable[tuple[Generation, Generation | None]]
    ) -> Iterator[list[tuple[Line, Generation, int]]]:
        """This shard's lines, each with the holder of its top logprobs and their usable number."""
        batch, size = [], 0
        for generation, reference in pairs:
            line, lister = self._filter.admit(generation), reference or generation
            longest = max((len(entry or ()) for entry in listings(lister)[1]), default=0)
            self._longest_list = max(self._longest_list, longest)
            if line.number % self._shard[1] != self._shard[0]:
                continue
            batch.append((line, lister, usable_width(longest, self._longest_list)))
            size += len(line.prompt) + len(line.tokens) + 1
            if size >= _BATCH_TOKENS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _take_stock(self, line: Line) -> None:
        record_structure(self._totals.structure, line)
        record_listed_ranks(self._totals.ranks, line)
        if line.skip_reason:
            self._totals.skipped[line.skip_reason] += 1
        else:
            self._totals.sampled[line.trust].lines += 1
            self._totals.hidden_stops += line.lacks_its_stop

    def _score(self, models: Models, lines: list[Line]) -> None:
        prompts = [line.echo for line in lines if line.echo]
        wanted = [line for line in (*lines, *prompts) if self._worth_scoring(line)]
        trails = {order: Trail() for order in self._config.distributions}
        misfits = values.Misfits()
        for block in scored_blocks(models, wanted):
            self._settle(block, trails, misfits)
        values.record_displacements(self._totals.displaced, misfits)
        if misfits.first and not self._totals.displaced.starts_tried:
            self._try_other_starts(models, misfits.first[0])
        self._count_copies(lines, trails[self._config.distributions[0]])

    def _worth_scoring(self, line: Line) -> bool:
        reports = values.reports_values(line) or line.generation.ranks
        return bool(line.tokens and (line.counted or reports or self._only_support(line)))

    def _only_support(self, line: Line) -> bool:
        """In float32 an impossible token is proof, even on a line that is no fresh draw."""
        return line.skip_reason == SHARED_SEED and self._allowance.exact and filters(line.settings)

    def _settle(self, block: Block, trails: Mapping[str, Trail], misfits: values.Misfits) -> None:
        line = block.places[0][0]
        groups = distinct_orders(block.settings, self._config.distributions)
        found, by_order = SampledTotals(candidates_differ=int(len(groups) > 1)), {}
        for first, orders in groups.items():
            distributions = TargetDistributions(block, first, self._allowance)
            sums = CandidateTotals()
            if line.counted:
                sums = score_block(distributions, trails[first])
            elif self._only_support(line):
                count_filtered_out(sums, distributions)
            for order in orders:
                found.candidates[order] = sums
                by_order[order] = distributions
        self._totals.sampled[line.trust].add(found)
        values.record_values(self._totals, by_order, misfits)
        record_model_ranks(self._totals.ranks, by_order[self._config.distributions[0]])

    def _try_other_starts(self, models: Models, line: Line) -> None:
        """See whether a BOS token explains a line whose logprobs fit no convention."""
        self._totals.displaced.starts_tried += 1
        bos = getattr(models.target.config, "bos_token_id", None)
        for prompt in values.other_starts(line, bos):
            trial = Totals()
            try:
                for block in scored_blocks(models, [replace(line, prompt=prompt)]):
                    distributions = {
                        order: TargetDistributions(block, order, self._allowance)
                        for order in self._config.distributions
                    }
                    values.record_values(trial, distributions, values.Misfits())
            except UsageError:  # the longer prompt does not fit, or the BOS is no token
                continue
            if len(line.tokens) > 3 and {
                f.verdict for f in logprob_findings(trial, self._config)
            } == {"pass"}:
                self._totals.displaced.other_start += 1

    def _read(self, line: Line, lister: Generation, width: int) -> None:
        if not line.counted:
            return
        tokens, lists = listings(lister)
        if tokens[: len(line.tokens)] != line.tokens[: len(tokens)]:
            raise UsageError(f"the reference for generation {line.number + 1} has other tokens")
        shaped = line.settings.temperature != 1 or filters(line.settings)
        found = SampledTotals(candidates_differ=int(shaped))
        for reading in READINGS:
            sums, trail = score_listed(line, lists, width, reading, self._allowance)
            found.candidates[reading] = sums
        self._totals.sampled[line.trust].add(found)
        self._count_copies([line], trail)

    def _count_copies(self, lines: Iterable[Line], trail: Trail) -> None:
        for line in lines:
            chance = trail.log_chances.get(line.number, 0.0)
            if line.duplicate and chance < math.log(_COINCIDENCE / (line.number + 1) ** 2):
                self._totals.improbable_duplicates += 1

    def _mark(self) -> None:
        trust: Trust = "ids" if self._totals.sampled["ids"].lines else "text"
        evidence = best_candidate(self._totals, self._final_config(), trust).evidence
        self._history.append((evidence.tokens, evidence.log_e_value))


def merge(parts: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """The findings for a whole transcript, from the `partial()` result of each of its shards."""
    return _findings(*_merged(parts), ())


def merged_notes(parts: Sequence[Mapping[str, Any]]) -> list[str]:
    return _notes(*_merged(parts))


def _merged(parts: Sequence[Mapping[str, Any]]) -> tuple[Totals, JudgeConfig]:
    if any(part.get("version") != PARTIAL_VERSION for part in parts):
        raise UsageError("a shard's result comes from another version of losscheck")
    shards = sorted(tuple(part["shard"]) for part in parts)
    if not parts or shards != [(index, len(parts)) for index in range(len(parts))]:
        raise UsageError(f"merging needs each shard exactly once, not {shards}")
    if any(part["terms"] != parts[0]["terms"] for part in parts):
        raise UsageError("the shards were given different transcripts or options")
    totals = Totals()
    for part in parts:
        totals.add(Totals.from_dict(part["totals"]))
    return totals, JudgeConfig(**parts[0]["terms"])


def _findings(totals: Totals, config: JudgeConfig, history: History) -> list[Finding]:
    findings = [*sampling_findings(totals, config, history), *logprob_findings(totals, config)]
    return [finding for finding in findings if finding.check in config.checks]


def _notes(totals: Totals, config: JudgeConfig) -> list[str]:
    findings = _findings(totals, config, ())
    notes = [config.rounding] if findings else []
    for finding in findings:
        if isinstance(floor := finding.details.get("temperature_floor"), float):
            notes.append(
                f"A temperature error below about {floor - 1:.1%} cannot be told from rounding."
            )
    if shared := totals.skipped[SHARED_SEED]:
        notes.append(f"{shared:,} lines reuse a seed, and are not evidence on the distribution.")
    if config.copied or totals.improbable_duplicates:
        notes.append("Some lines repeat more often than chance allows; each prefix counts once.")
    return notes


def _candidates(name: str, choice: str, known: Iterable[str]) -> list[str]:
    if choice != "auto" and choice not in known:
        raise UsageError(f"unknown {name} {choice!r}; known: auto, {', '.join(known)}")
    return list(known) if choice == "auto" else [choice]
