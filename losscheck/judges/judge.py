"""Judging a stream of generations: their distribution, support, logprobs and ranks."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, Self

from losscheck.errors import UsageError
from losscheck.judges.endings import Limits, hides_its_stop
from losscheck.judges.logprobs import values
from losscheck.judges.logprobs.ranking import record_listed_ranks
from losscheck.judges.logprobs.structure import record_structure
from losscheck.judges.logprobs.verdicts import logprob_findings
from losscheck.judges.options import DEFAULT_RESOLUTION, Options
from losscheck.judges.rounding import Precision
from losscheck.judges.sampled.blocks import JudgeModels
from losscheck.judges.sampled.candidates import Candidate, best_candidate
from losscheck.judges.sampled.config import JudgeConfig
from losscheck.judges.sampled.duplicates import Chances
from losscheck.judges.sampled.exhibits import History
from losscheck.judges.sampled.lines import EMPTY, SHARED_SEED, Line, LineFilter, listings
from losscheck.judges.sampled.listed import READINGS, usable_width
from losscheck.judges.sampled.verdicts import sampling_findings
from losscheck.judges.scoring import Scoring
from losscheck.judges.totals import Totals
from losscheck.models.compat import has_router, vocabulary_size
from losscheck.models.precision import rounded_copy
from losscheck.models.scoring import tokens_worth_a_pass
from losscheck.report import Finding, Verdict, worst
from losscheck.settings import ORDERS, orders_of, pinned_orders
from losscheck.transcript import Generation

PARTIAL_VERSION = 3
_CHECKS = ("distribution", "support", "logprobs", "ranks")
# Lines with the same settings are scored together, so a small vocabulary takes larger batches.
_BATCH_TOKENS, _BATCH_LOGITS = 1024, 2**23


class SampledJudge:
    """Takes generations as they come. Its verdict is valid whenever it is read.

    With a `target`, tokens are judged against that model, and a `draft` adds bets on faults of
    speculation. Without one, they are judged against top logprobs. For `shard=(i, n)`, give each
    of n judges every line, and `merge` their `partial()` results. A line is judged in the order
    of settings that it states; `order` is for those that state none. The target's `tokenizer` lets
    identical texts be judged without their ids.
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
        tokenizer: Any = None,
    ) -> None:
        options = options or Options()
        if not 0 <= shard[0] < shard[1]:
            raise UsageError(f"shard must be (i, n) with 0 <= i < n, not {shard!r}")
        orders = _candidates("order", order, ORDERS)
        if order != "auto":
            orders = [each for name in pinned_orders(order) for each in orders_of(name)]
        self._precision = Precision.of(options.dtype, logit_tolerance)
        self._allowance = self._precision.for_sampling(
            "own logprobs" if target is None else "model"
        )
        if self._allowance.dtype is None:
            low_precision = None
        elif low_precision is None:
            low_precision = rounded_copy(target, self._allowance.dtype)
        self._models = None if target is None else JudgeModels(target, low_precision, draft)
        self._chances = self._models and Chances(self._models, self._allowance, orders, tokenizer)
        router = target is not None and has_router(target)
        self._config = JudgeConfig(
            alpha=options.alpha,
            resolution=options.resolution or DEFAULT_RESOLUTION,
            distributions=orders if self._models else list(READINGS),
            conventions=_candidates("convention", convention, values.CONVENTIONS),
            checks=[check for check in _CHECKS if options.selects(check)],
            basis="model" if self._models else "own logprobs",
            rounding=str(self._allowance),
            low_precision=low_precision is not None,
            exact=self._allowance.exact and not router,
            router=router,
            draft=draft is not None and target is not None,
        )
        self._shard = shard
        self._start(LineFilter(by_ids=self._models is not None), ())

    def _start(self, line_filter: LineFilter, wholes: Sequence["SampledJudge"]) -> None:
        self._filter, self._wholes = line_filter, wholes
        self._filters = [line_filter]  # with those of its parts
        self._totals = Totals()
        self._history: list[tuple[int, float]] = []
        self._longest_list = 0

    def part(self, alpha: float | None = None, resolution: float | None = None) -> Self:
        """A judge for some lines by themselves. What it is given counts for this judge too.

        It shares the models, and the seeds and prefixes that have gone by. It numbers its own
        lines. Its `alpha` is spent beside this judge's. That and `resolution` default to the same.
        """
        part = copy.copy(self)
        given = {"alpha": alpha or self._config.alpha}
        given["resolution"] = resolution or self._config.resolution
        part._config = self._config.model_copy(update=given)
        part._start(self._filter.part(), [self, *self._wholes])
        for whole in part._wholes:
            whole._filters.append(part._filter)
        return part

    def add(
        self,
        generations: Iterable[Generation],
        reference: Iterable[Generation] | None = None,
        live: bool = False,
    ) -> None:
        """Judge more lines. `reference` has a second server's top logprobs for those tokens.

        With `live`, each line answers a request of its own, so identical ones are no copies.
        """
        if reference is not None and self._models is None:
            self._use_second_server()
        others = repeat(None) if reference is None else reference
        for batch in self._batches(zip(generations, others, strict=reference is not None), live):
            scoring = Scoring(self._config, self._allowance)
            for line, _, _ in batch:
                _take_stock(scoring.totals, line)
            if self._chances:
                first_misfit = not self._totals.displaced.starts_tried
                scoring.by_model(self._chances, [line for line, _, _ in batch], first_misfit)
            else:
                for line, lister, width in batch:
                    scoring.by_listing(line, lister, width)
            for judge in (self, *self._wholes):
                judge._totals.add(scoring.totals)
                evidence = judge._best().evidence
                judge._history.append((evidence.tokens, evidence.log_e_value))

    @property
    def tokens(self) -> int:
        """How many independent sampled tokens have been judged."""
        return self._history[-1][0] if self._history else 0

    @property
    def least_batch(self) -> int:
        """How many tokens to `add` at once, if the model is read anew for each batch; else 0."""
        return tokens_worth_a_pass(self._models.target) if self._models else 0

    def log_chance(self, generation: Generation) -> float:
        """The log of the most that an honest subject gives to this output; 0 if it is unknown."""
        if not (self._chances and generation.prompt_token_ids):
            return 0.0
        return self._chances.log_at_most(LineFilter(by_ids=True).admit(generation))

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
        copied = any(each.copied for each in self._filters)
        lines = sum(each.lines for each in self._filters)
        return self._config.model_copy(update={"copied": copied, "lines": lines})

    def _best(self) -> Candidate:
        by_ids = self._totals.sampled["ids"].lines
        return best_candidate(self._totals, self._final_config(), "ids" if by_ids else "text")

    def _use_second_server(self) -> None:
        self._allowance = self._precision.for_sampling("second server")
        update = {"basis": "second server", "rounding": str(self._allowance)}
        self._config = self._config.model_copy(update=update)

    def _batches(
        self, pairs: Iterable[tuple[Generation, Generation | None]], live: bool
    ) -> Iterator[list[tuple[Line, Generation, int]]]:
        """This shard's lines, each with the holder of its top logprobs and their usable number."""
        batch, size, most = [], 0, max(_BATCH_TOKENS, self.least_batch)
        if self._models:
            most = max(most, _BATCH_LOGITS // vocabulary_size(self._models.target))
        for generation, reference in pairs:
            line, lister = self._filter.admit(generation, live), reference or generation
            longest = max((len(entry or ()) for entry in listings(lister)[1]), default=0)
            self._longest_list = max(self._longest_list, longest)
            if line.number % self._shard[1] != self._shard[0]:
                continue
            batch.append((line, lister, usable_width(longest, self._longest_list)))
            size += len(line.tokens) + 1
            if size >= most:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _take_stock(totals: Totals, line: Line) -> None:
    record_structure(totals.structure, line)
    if line.generation.ranks:
        record_listed_ranks(totals.ranks, line)
    totals.hidden_stops += line.counted and hides_its_stop(
        line.generation, Limits(eos_token_ids=())
    )
    if line.skip_reason or not line.tokens:
        totals.skipped[line.skip_reason or EMPTY] += 1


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
    if findings and config.router:
        notes.append(
            "The model is a mixture of experts, whose logits can jump under honest rounding. So no "
            "single token is proof, and rare tokens count only above one in a thousand."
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
