"""After a fail: vary one thing at a time, to find the smallest traffic that still fails.

A trigger is named only if the traffic is clean three times without it, and then fails three times
of three with it. If it made no difference, that would happen at most once in 64. Small traffic
may lack another way to the same fault, so the whole scenario must be clean without it too.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from losscheck.errors import SubjectError
from losscheck.report import Finding
from losscheck.serving import sizes, variations
from losscheck.serving.sizes import SHORT_OUTPUT, SHORT_PROMPT
from losscheck.serving.trials import TRIES, SearchEnded, ServerTrials
from losscheck.serving.variations import Traffic, requests_in
from losscheck.serving.workload import Budget

_KINDS = (("distribution", "support", "greedy"), ("logprobs", "ranks"), ("length", "stopping"))
_FEWEST_TRIALS = 8  # the first, and what it takes to name one trigger
_FEWEST_REQUESTS = 4
_MARGIN = 3  # times the requests that were seen to fail, so that a trial seldom misses the fault
_STEP_BACK = 64  # tokens from the context limit: more than any block of drafts

Change = Callable[[Traffic], Traffic]


def kind_of(check: str) -> tuple[str, ...] | None:
    """The checks that may show the same fault. None, if sending again would not show it."""
    return next((kind for kind in _KINDS if check in kind), None)


@dataclass
class Trigger:
    traffic: Traffic  # the smallest that was seen to fail
    conditions: list[str] = field(default_factory=list)  # each completes "The fault shows only"
    settings_only: bool = True  # whether they say nothing of batches, lengths or the cache
    problem: str | None = None  # why the search ended early


def find_trigger(trials: ServerTrials, traffic: Traffic, finding: Finding) -> Trigger:
    search = _Search(trials, traffic)
    try:
        search.run(finding.witness.prompt if finding.witness else [])
    except (SearchEnded, SubjectError) as error:
        search.found.problem = str(error)
    search.found.traffic = trials.clearest or traffic
    return search.found


class _Search:
    def __init__(self, trials: ServerTrials, whole: Traffic) -> None:
        self.trials, self.whole, self.found = trials, whole, Trigger(whole)
        self.traffic = whole  # what the trials vary: it fails with a margin
        self.few: int | None = None  # requests of each wave that failed, without that margin
        self.edges: list[Change] = []  # each takes it to the very edge of failing

    def run(self, prompt: Sequence[int]) -> None:
        self.start_small(prompt)
        if self.goes_on_without(variations.plain):
            self.whole = variations.plain(self.whole)
        keeps_its_lengths = self.needs_the_limit() or self.needs_the_cache()
        keeps_its_lengths |= self.needs_load(keeps_its_lengths)
        self.vary_requests()
        if not keeps_its_lengths:
            self.vary_lengths()
        with suppress(SearchEnded):  # the conditions stand, whatever is left to cut
            self.cut_to_the_edges()

    def goes_on_without(self, change: Change) -> bool:
        """Whether it still fails after the change, which is then kept."""
        changed = change(self.traffic)
        twice = (self.trials.fails(changed) for _ in range(2))  # once may be luck, with no margin
        if stays := changed == self.traffic or self.fails_early(changed) or all(twice):
            self.traffic = changed
        return stays

    def needs(self, change: Change) -> bool:
        """Whether the change takes the fault away."""
        changed = change(self.traffic)
        if changed == self.traffic or self.fails_early(changed):
            return False
        return self.trials.is_clean(changed)

    def fails_early(self, traffic: Traffic) -> bool:
        """Most changes leave the fault, which a part of the traffic shows for less."""
        part = sizes.first(traffic, self.few)
        return part != traffic and self.trials.fails(part)

    def always_needs(self, change: Change) -> bool:
        """Whether it takes the fault from the whole scenario too, if that can be afforded."""
        changed = change(self.whole)
        affordable = (self.trials.left * (1 / TRIES)).covers(
            Budget.of(requests_in(changed)) * self.trials.rounds
        )
        return self.whole == self.traffic or not affordable or not self.trials.fails(changed)

    def name(self, *conditions: str, are_settings: bool = False) -> None:
        """Add conditions without which the traffic was clean, if with them it fails every time."""
        self.found.settings_only &= are_settings
        if conditions and not all(self.trials.fails(self.traffic) for _ in range(TRIES)):
            raise SearchEnded("the fault comes and goes, so its absence proves nothing")
        self.found.conditions += conditions

    def start_small(self, prompt: Sequence[int]) -> None:
        """The witness alone, if that fails. Or else the first few requests of each wave."""
        afforded = self.trials.left * (1 / _FEWEST_TRIALS)
        alone = sizes.alone(self.whole, prompt)
        # One wrong token is proof, so it may fail once by luck.
        if alone and all(self.trials.fails_clearly(alone) for _ in range(TRIES)):
            self.traffic = alone
            return
        count, last = _FEWEST_REQUESTS, None
        while (some := sizes.first(self.whole, count)) != last:
            if not afforded.covers(Budget.of(requests_in(some))):
                raise SearchEnded("the fault takes too many tokens to show")
            if self.trials.fails_clearly(some):
                self.add_margin(count, afforded)
                return
            count, last = 2 * count, some
        self.trials.rounds = _MARGIN
        if not self.trials.fails_clearly(self.whole):
            raise SearchEnded("the fault did not come back when like requests were sent")

    def add_margin(self, count: int, afforded: Budget) -> None:
        """More of the scenario's requests, or if it has no more, several rounds of them."""
        least = Budget.of(requests_in(sizes.first(self.whole, count)))
        for times in range(_MARGIN, 0, -1):
            self.traffic, self.few = sizes.first(self.whole, count * times), count
            cost = Budget.of(requests_in(self.traffic))
            self.trials.rounds = max(round(times * least.tokens / cost.tokens), 1)
            if afforded.covers(cost * self.trials.rounds):
                break

    def needs_the_limit(self) -> bool:
        longest = sizes.longest_prompt(self.traffic) + sizes.longest_output(self.traffic)
        if longest + _STEP_BACK < self.trials.subject.context + SHORT_OUTPUT:
            return False
        steps = min(_STEP_BACK, self.trials.subject.context // 4)
        if needed := self.needs(partial(sizes.without_start, tokens=steps)):
            self.name("near the context limit")
        return needed

    def needs_the_cache(self) -> bool:
        if needed := self.needs(variations.uncached):
            self.name("with the prefix cache")
        else:
            self.traffic = variations.uncached(self.traffic)
        return needed

    def needs_load(self, keeps_its_lengths: bool) -> bool:
        """Name how many requests it takes at once. True if what counts is their tokens instead."""
        alone = sizes.at_once(sizes.first(self.traffic, self.few), 1)
        if sizes.widest(self.traffic) == 1 or self.trials.fails(alone):
            self.edges.append(partial(sizes.at_once, most=1))
            return False
        is_short = not keeps_its_lengths and self.goes_on_without(sizes.cut_both)
        if not is_short and self.needs_preemption():
            return True
        # Short requests may be over before the last of them arrives.
        context = self.trials.subject.context
        narrowed: Callable[..., Traffic] = sizes.at_once
        if is_short:
            narrowed = partial(sizes.overlapping, context=context)
        cap = partial(narrowed, self.traffic)
        if not (edge := self.edge(cap, 1, sizes.widest(self.traffic))):
            return False
        fewer = sizes.longer(cap(edge // 2), context)
        if edge > 2 and not (is_short or keeps_its_lengths) and self.trials.fails(fewer, TRIES):
            self.name("with many tokens in flight at once")
            return True
        self.goes_on_without(partial(sizes.at_once, most=_MARGIN * edge))
        self.name(f"with {edge} or more requests at once")
        self.edges.append(partial(narrowed, most=edge))
        return False

    def needs_preemption(self) -> bool:
        """Whether the fault goes when so few requests run at once that none is preempted."""
        trials, width = self.trials, sizes.widest(self.traffic)
        while not trials.failed_unpreempted and (width := width // 2):
            calmer = sizes.at_once(self.traffic, width)
            if not trials.fails(calmer) and not trials.preempted:
                if needed := trials.is_clean(calmer, TRIES - 1):
                    self.name("when the server preempts requests")
                return needed
        return False

    def vary_lengths(self) -> None:
        """A long output is tried as a long prompt: either may be needed only for its positions."""
        cut = partial(sizes.cut_outputs, most=SHORT_OUTPUT)
        if not self.goes_on_without(cut) and not self.goes_on_without(sizes.outputs_as_prompts):
            top = sizes.longest_output(self.traffic)
            edge = self.edge(partial(sizes.cut_outputs, self.traffic), SHORT_OUTPUT, top, step=16)
            if edge and self.always_needs(partial(sizes.cut_outputs, most=edge - 16)):
                self.name(f"past about {edge - 16:,} new tokens")
            return
        cap, top = partial(sizes.cut_prompts, self.traffic), sizes.longest_prompt(self.traffic)
        if not (edge := self.edge(cap, SHORT_PROMPT, top)):
            self.traffic = cap(SHORT_PROMPT)
            return
        self.goes_on_without(partial(sizes.cut_prompts, most=edge + SHORT_OUTPUT))
        self.edges.append(partial(sizes.cut_prompts, most=edge))
        tokens, context = sizes.longest_output(self.traffic), self.trials.subject.context
        condition = f"past {edge - 1:,} prompt tokens"
        without = partial(sizes.cut_prompts, most=edge - 1)
        if self.trials.fails(sizes.with_outputs(cap(edge - 1), tokens + 2 * SHORT_OUTPUT, context)):
            # The last tokens of the edge's outputs were wrong. A round number among them is likely.
            power = 1 << (edge + tokens).bit_length() - 1
            length = power if power >= edge - 1 else edge + tokens // 2
            condition = f"past about {length:,} tokens of prompt and output together"
            without = partial(sizes.cut_both, prompts=edge - 1, outputs=tokens)
        if self.always_needs(without):
            self.name(condition)
        else:
            self.name()

    def edge(
        self, cap: Callable[[int], Traffic], least: int, top: int, step: int = 1
    ) -> int | None:
        """The least size that fails, where one `step` less is clean. None if `least` fails.

        Edges mostly lie at powers of two, and small trials are cheap, so those come first.
        """
        failing, few = top, self.few

        def fails(size: int) -> bool:
            traffic = cap(size)
            return self.trials.fails(
                sizes.first(traffic, few and max(few, 2 * sizes.widest(traffic)))
            )

        while failing > least:
            clean = 0
            while (size := max(2 * clean, least)) < failing and not fails(size):
                clean = size
            failing, size = min(size, failing), clean + step
            while clean and size < failing:
                clean, failing = (clean, size) if fails(size) else (size, failing)
                size = max((clean + failing) // 2, clean + step)
            if not clean:
                break
            if self.trials.is_clean(cap(clean)):
                return clean + step
            failing, few = clean, None
        return None

    def vary_requests(self) -> None:
        """Each change is made to the same traffic, so that nothing else replaces a condition."""
        trials, smaller, needed = self.trials, self.traffic, []
        for change in variations.changes(self.traffic, trials.kind, trials.subject.settings):
            if not self.needs(change.apply):
                smaller = change.apply(smaller) if change.simplifies else smaller
            elif self.always_needs(change.apply):
                needed.append(change)
        conditions = (change.condition for change in needed)
        self.name(*conditions, are_settings=all(change.is_setting for change in needed))
        self.goes_on_without(lambda _: smaller)

    def cut_to_the_edges(self) -> None:
        """Leave the smallest that fails clearly twice as the last that was tried."""
        smallest = self.traffic
        for edge in self.edges:
            smallest = edge(smallest)
        width = sizes.widest(smallest)
        for traffic in (sizes.first(smallest, 2 * max(width, 2)), smallest, self.traffic):
            kept = self.trials.clearest
            if self.trials.fails_clearly(traffic) and self.trials.fails_clearly(traffic):
                return
            self.trials.clearest = kept


def explained(finding: Finding, trigger: Trigger) -> Finding:
    """The finding with its trigger as its cause.

    A judge's own guess assumes a fault in every request alike, so it stays only if that may hold.
    """
    requests = list(requests_in(trigger.traffic))
    size = f"{len(requests):,} request{'s' * (len(requests) > 1)}"
    cause, told = finding.cause if trigger.settings_only else None, []
    if trigger.conditions:
        shows = "only " + ", and only ".join(trigger.conditions)
        told.append(f"It shows {shows}.")
        cause = f"{cause}; {shows}" if cause else shows
    if trigger.problem:
        told.append(f"The search for its trigger ended early: {trigger.problem}.")
    elif not trigger.conditions:
        told.append("No batch, length, cache or setting was found that it depends on.")
    return finding.model_copy(
        update={
            "message": " ".join([finding.message, *told, f"The replay sends {size}."]),
            "cause": cause,
            "details": finding.details | {"triggers": [*trigger.conditions]},
        }
    )
