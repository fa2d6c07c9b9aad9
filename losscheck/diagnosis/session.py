"""Running the two sides in each scenario, and judging what they give."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product

import torch

from losscheck.diagnosis.plan import DiagnoseOptions, fresh_requests, repeated_requests
from losscheck.diagnosis.reproduce import reproduce
from losscheck.diagnosis.sides import RunShape, SideSource
from losscheck.errors import UsageError
from losscheck.judges.greedy.compare import compare
from losscheck.judges.greedy.explain import VERDICTS
from losscheck.judges.greedy.lists import coarsest_grid
from losscheck.judges.greedy.outputs import ROLES, has_prompt, output_of
from losscheck.judges.greedy.pairing import Pair, pair_up
from losscheck.judges.greedy.reported import compare_reported
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.logprobs.alone import judge_logprobs
from losscheck.judges.logprobs.paths import same_tokens
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.keywords import Progress
from losscheck.models.compat import has_router
from losscheck.models.devices import dtype_name
from losscheck.models.loading import ModelCopies
from losscheck.report import Divergence, Finding
from losscheck.report.coverage import Coverage
from losscheck.subjects.source import Request
from losscheck.subjects.sources import runs_here
from losscheck.transcript import Generation

_CONTROL_CONCURRENCY = 4  # another batch shape than one request at a time
_TABLE_BATCH = 2
_SILENT_PROMPTS = 8
_BY_GRAVITY = ("tie", "rounding", "unknown", "fault")


class Session:
    def __init__(
        self,
        plan: DiagnoseOptions,
        model: ModelCopies | None,
        sides: dict[str, SideSource],
        track: Progress,
    ) -> None:
        self.plan, self.model, self.sides, self.track = plan, model, sides, track
        self.saves = dict(zip(ROLES, plan.saves, strict=True))
        self.scorer = GreedyScorer(model, track) if model else None
        self.requests = self._requests()
        self.scenarios = self._scenarios()
        if len(self.scenarios) > 1 and any(plan.saves):
            raise UsageError(
                "a transcript holds one run: give one dtype, batch size and concurrency"
            )

    def record(self) -> Results:
        for role, side in self.sides.items():
            side.run(self.requests, self.scenarios[0], self.track, self.saves[role])
        flags = " ".join(f"--{role} {self.saves[role]}" for role in self.sides)
        message = f"Recorded, and not judged yet. To judge it, run diagnose with {flags}."
        return Results([Finding(check="greedy", verdict="inconclusive", message=message)])

    def judge(self) -> Iterator[Results]:
        """The judgement so far, after each scenario, and last the whole."""
        results = Results(notes=self._notes())
        gravest: dict[int, tuple[Divergence, RunShape, Pair]] = {}
        for number, scenario in enumerate(self.scenarios):
            pairs, judged = self._judge_one(scenario)
            judged = judged.within(scenario.label(self.scenarios))
            results.extend(judged)
            for found in judged.divergences:
                held = gravest.get(found.prompt_index)
                if not held or _BY_GRAVITY.index(found.cause) > _BY_GRAVITY.index(held[0].cause):
                    step = self._doubt(found) + found.next_step
                    found = found.model_copy(update={"next_step": step})
                    gravest[found.prompt_index] = found, scenario, pairs[found.prompt_index]
            results.divergences = [gravest[index][0] for index in sorted(gravest)]
            to_come = [
                Coverage(scenario=later.label(self.scenarios), check="greedy", planned=len(pairs))
                for later in self.scenarios[number + 1 :]
            ]
            yield replace(results, coverage=results.coverage + to_come)
        results.findings += self._without_logprobs(self.scenarios[0])
        results.divergences = list(self._reproduced([gravest[index] for index in sorted(gravest)]))
        yield results

    def _doubt(self, found: Divergence) -> str:
        for role, side in self.sides.items():
            if side.may_be_sampled and found.side_at_fault in (role, "both"):
                return (
                    f"First check that the {role} was asked for temperature 0: its file does not "
                    "say, and a sampled reply looks like this. "
                )
        return ""

    def _without_logprobs(self, scenario: RunShape) -> list[Finding]:
        """Some servers speculate only for requests that ask for no logprobs."""
        side = self.sides["candidate"]
        if not side.source.capabilities.served:
            return []
        asked = side.run(self.requests, scenario, self.track).generations[:_SILENT_PROMPTS]
        if not any(each.logprobs for each in asked):
            return []
        requests = [replace(each, top_logprobs=None) for each in self.requests[:_SILENT_PROMPTS]]
        silent = list(side.source.generate(requests, concurrency=scenario.concurrency))
        tolerance = Precision(scenario.dtype, self.plan.logit_tolerance).unmeasured
        router = self.model is not None and has_router(self.model.config)
        return [same_tokens(asked, silent, max(tolerance, 2 * coarsest_grid(asked)), router)]

    def _judge_one(self, scenario: RunShape) -> tuple[list[Pair], Results]:
        alone = replace(scenario, batch_size=1, concurrency=self.plan.concurrency[0])
        baseline, candidate = (
            self.sides[role].run(self.requests, shape, self.track, self.saves[role])
            for role, shape in zip(ROLES, (alone, scenario), strict=True)
        )
        pairs = pair_up(baseline.generations, candidate.generations, self.model)
        precision = Precision(scenario.dtype, self.plan.logit_tolerance)
        names = [side.name for side in self.sides.values()]
        alpha = self.plan.options.alpha / len(self.scenarios) / 2  # for tokens, and for logprobs
        if self.scorer and any(has_prompt(first) for first, _ in pairs):
            judgement = compare(pairs, self.scorer, precision, names=names, alpha=alpha)
        elif self.scorer:
            raise UsageError("the model cannot judge outputs without their prompts; give --prompt")
        else:
            judgement = compare_reported(pairs, precision, names=names)
            if judgement.divergences and (control := list(self._control(pairs, alone))):
                judgement = compare_reported(pairs, precision, names=names, control=control)
        for place, (role, side) in enumerate(self.sides.items()):
            if role == "candidate" or scenario == alone:  # otherwise it has been judged before
                lines = [pair[place] for pair in pairs]
                judgement.extend(self._logprobs(side, lines, precision, alpha / 2).within(role))
        if candidate.speculated is False:
            judgement.findings.append(_never_ran(names[1]))
        counts = {"rows_at_once": max(scenario.batch_size, scenario.concurrency)}
        counts |= {"planned": len(self.requests)}
        judgement.coverage = [
            each.model_copy(update=counts if self.requests else {}) for each in judgement.coverage
        ]
        return pairs, judgement

    def _logprobs(
        self, side: SideSource, lines: Sequence[Generation], precision: Precision, alpha: float
    ) -> Results:
        """What is wrong with a side's logprobs. Doubts only warn: the question is on tokens."""
        greedy = [
            each.model_copy(update={"settings": {"temperature": 0} | each.settings})
            for each in lines
        ]
        model = None if runs_here(side.source) else self.model
        return Results(
            [
                each if each.verdict == "fail" else each.model_copy(update={"verdict": "warning"})
                for each in judge_logprobs(greedy, model, precision, alpha)
                if each.verdict != "pass"
            ]
        )

    def _control(self, pairs: Sequence[Pair], alone: RunShape) -> Iterator[Pair]:
        """The baseline beside other runs of plain decoding: its own, at other concurrencies."""
        plain, side = [first for first, _ in pairs], self.sides["baseline"]
        if self.plan.control is not None:
            with closing(
                SideSource("control", self.plan.control, self.plan, None, None)
            ) as control:
                requests = self.requests or repeated_requests(plain, self.plan, None)
                yield from pair_up(
                    plain, control.run(requests, alone, self.track).generations, None
                )
        elif side.source.capabilities.served:
            other = 1 if alone.concurrency > 1 else _CONTROL_CONCURRENCY
            for level in self.plan.concurrency[1:] or [other]:
                again = side.run(self.requests, replace(alone, concurrency=level), self.track)
                yield from pair_up(plain, again.generations, None)

    def _reproduced(
        self, found: Sequence[tuple[Divergence, RunShape, Pair]]
    ) -> Iterator[Divergence]:
        plan, left = self.plan, self.plan.explain
        for divergence, scenario, pair in found:
            forked = None not in (divergence.baseline_token, divergence.candidate_token)
            if self.model and left and forked and VERDICTS[divergence.cause] == "pass":
                left -= 1
                divergence = reproduce(
                    divergence,
                    output_of(divergence.prompt_index, pair[0], self.model, "the baseline"),
                    self.model,
                    scenario.dtype or torch.bfloat16,
                    batch_sizes=[size for size in plan.batch_sizes if size > 1] or [_TABLE_BATCH],
                    layers=plan.layers,
                    track=self.track,
                )
            yield divergence

    def _requests(self) -> list[Request]:
        saved = [side.saved for side in self.sides.values() if side.saved is not None]
        if len(saved) == len(self.sides):
            return []
        if saved:
            return repeated_requests(saved[0], self.plan, self.model)
        return fresh_requests(self.plan, self.model)

    def _scenarios(self) -> list[RunShape]:
        """Only what the sides can vary. A batch cannot be larger than the list of prompts."""
        plan, sources = self.plan, [side.source for side in self.sides.values()]
        if len(plan.dtypes) > 1 and not all(source.capabilities.local for source in sources):
            raise UsageError("a file or a server ran in one precision, so give one --dtype")
        last = sources[-1].capabilities
        batches = last.batches and not last.served
        sizes = [min(size, len(self.requests)) for size in plan.batch_sizes] if batches else [1]
        levels = plan.concurrency if last.served else plan.concurrency[:1]
        dtypes: list[torch.dtype | None] = [*plan.dtypes] or [None]
        every = product(dtypes, sizes, levels)
        return list(dict.fromkeys(RunShape(*values) for values in every))

    def _notes(self) -> list[str]:
        notes = []
        for role, side in self.sides.items():
            source = side.source
            if side.may_be_sampled:
                notes.append(f"The {role} records no temperature, and is taken to be greedy.")
            if not runs_here(source):
                continue
            if not self.plan.dtypes:
                stored = dtype_name(source.model.stored_dtype)
                hint = f" Pass --dtype {stored} to hold it to that." * (stored != "bfloat16")
                notes.append(
                    f"The model ran in {stored}, the precision that it is stored in.{hint}"
                )
            if source.draft is None and source.drafts:
                notes.append("With no --draft, a copy of the target with blurred logits drafted.")
            alone = not source.capabilities.batches and max(self.plan.batch_sizes) > 1
            if role == "candidate" and alone:
                notes.append(f"{side.name} takes one prompt at a time, so it ran in no batch.")
        return notes


def _never_ran(name: str) -> Finding:
    return Finding(
        check="greedy",
        scenario="speculation",
        verdict="inconclusive",
        message=f"Speculation never ran: {name} drafted no token, so this shows nothing about it. "
        "Switch it on, or use longer outputs; lookup drafts need text that repeats.",
    )
