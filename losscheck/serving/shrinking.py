"""After a fail: vary one thing at a time, to find the smallest traffic that still fails.

A trigger is named only if the traffic is clean three times without it, and then fails three times
of three with it. If it made no difference, that would happen at most once in 64.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from losscheck.errors import SubjectError
from losscheck.report import Finding
from losscheck.serving import variations
from losscheck.serving.judging import judge
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.variations import Traffic, requests_in
from losscheck.serving.workload import Budget, Workload

_TRIES = 3
# The fault is proven already, so a trial needs less evidence. A hundred trials err once in a
# thousand runs, and the last three would all have to.
_TRIAL_ALPHA = 1e-5
_TRIALS_AFFORDED = 50  # about what a search takes
_KINDS = (("distribution", "support", "greedy"), ("logprobs", "ranks"), ("length", "stopping"))


def kind_of(check: str) -> tuple[str, ...] | None:
    """The checks that may show the same fault. None, if sending again would not show it."""
    return next((kind for kind in _KINDS if check in kind), None)


@dataclass
class Trigger:
    traffic: Traffic  # the smallest that was seen to fail
    conditions: list[str] = field(default_factory=list)  # each completes "The fault shows only"
    settings_only: bool = True  # whether they say nothing of batches, lengths or the cache
    problem: str | None = None  # why the search ended early


class _Ended(Exception):
    pass


class _Trials:
    def __init__(self, subject: ServerUnderTest, kind: Sequence[str], budget: Budget) -> None:
        self.subject, self.kind, self.left = subject, kind, budget
        self.fresh = True  # whether each trial has new prompts, which no cache can hold
        self.count = 0

    def fails(self, traffic: Traffic, tries: int = 1, alpha: float = _TRIAL_ALPHA) -> bool:
        """Whether it fails in so many tries, which are judged together."""
        exchanges = []
        for _ in range(tries):
            cost = Budget.of(requests_in(traffic))
            if not self.left.covers(cost):
                raise _Ended("its budget ran out; a larger --max-tokens gives it more")
            self.left, self.count = self.left - cost, self.count + 1
            load = Workload(self.subject, cost, f"trial {self.count}")
            for wave in variations.renewed(traffic, load, prompts=self.fresh):
                load.send_wave(wave)
            exchanges += load.exchanges
            findings = judge(self.subject, "", exchanges, alpha).findings
            if any(each.verdict == "fail" and each.check in self.kind for each in findings):
                return True
        return False

    def needs(self, traffic: Traffic) -> bool:
        """Whether the fault is gone from `traffic`, and so needs what was taken out."""
        return not self.fails(traffic, _TRIES)


def find_trigger(
    subject: ServerUnderTest, traffic: Traffic, finding: Finding, budget: Budget, alpha: float
) -> Trigger:
    """`alpha` is the level at which `traffic` failed."""
    trials, found = _Trials(subject, kind_of(finding.check) or (), budget), Trigger(traffic)
    try:
        _search(trials, found, finding, alpha)
    except (_Ended, SubjectError) as error:
        found.problem = str(error)
    return found


def _search(trials: _Trials, found: Trigger, finding: Finding, alpha: float) -> None:
    _start_small(trials, found, finding, alpha)
    edges = [_lowest(trials, found, variations.AT_ONCE)]
    _vary_requests(trials, found)
    edges += [_lowest(trials, found, size) for size in variations.LENGTHS]
    with suppress(_Ended):  # the conditions stand, whatever is left to cut
        smallest = found.traffic
        for edge in edges:
            smallest = edge(smallest)
        if smallest != found.traffic and trials.fails(smallest, alpha=alpha):
            found.traffic = smallest
        while _halve(trials, found, alpha):
            pass


def _name(trials: _Trials, found: Trigger, conditions: list[str], settings_only: bool) -> None:
    """Add conditions without which the traffic was clean, if with them it fails every time."""
    found.settings_only &= settings_only
    if conditions and not all(trials.fails(found.traffic) for _ in range(_TRIES)):
        raise _Ended("the fault comes and goes, so its absence proves nothing")
    found.conditions += conditions


def _start_small(trials: _Trials, found: Trigger, finding: Finding, alpha: float) -> None:
    """Leave out the cache, and as many requests as it takes to afford the search."""
    afforded = trials.left * (1 / _TRIALS_AFFORDED)
    alone = variations.only(found.traffic, finding.witness.prompt) if finding.witness else []
    if alone and trials.fails(alone, alpha=alpha):
        found.traffic = alone
        return
    cached = any(request.cache for request in requests_in(found.traffic))
    if cached and trials.needs(found.traffic):
        trials.fresh = False
        _name(trials, found, ["with the prefix cache"], False)
    halved = False
    while not afforded.covers(Budget.of(requests_in(found.traffic))):
        if not _halve(trials, found, alpha):
            break
        halved = True
    if not halved and not trials.fails(found.traffic, _TRIES):
        raise _Ended("the fault did not come back when like requests were sent")


def _halve(trials: _Trials, found: Trigger, alpha: float) -> bool:
    """Only a half that fails at the first level will do, so that later trials have a margin."""
    for half in variations.halves(found.traffic):
        if trials.fails(half, alpha=alpha):
            found.traffic = half
            return True
    return False


def _lowest(trials: _Trials, found: Trigger, size: variations.Size) -> Callable[[Traffic], Traffic]:
    """Bisect for the least `size` that fails. The search goes on a little above that edge."""
    top = size.of(found.traffic)
    if top <= size.least or not (trials.fresh or size is variations.AT_ONCE):
        return lambda traffic: traffic
    clean, failing = size.least - 1, top
    while True:
        while failing - clean > 1:
            middle = size.least if clean < size.least else (clean + failing) // 2
            if trials.fails(size.cap(found.traffic, middle)):
                failing = middle
            else:
                clean = middle
        if failing == size.least or trials.needs(size.cap(found.traffic, clean)):
            break
        clean, failing = size.least - 1, clean
    safe = failing if failing == size.least else min(top, failing * 5 // 4 + 1)
    found.traffic = size.cap(found.traffic, safe)
    if failing > size.least:
        _name(trials, found, [size.words(failing)], False)
    return partial(size.cap, most=failing)


def _vary_requests(trials: _Trials, found: Trigger) -> None:
    """Each change is made to the same traffic, so that a condition is one that nothing replaces."""
    plain = variations.plain(found.traffic)
    if plain == found.traffic or trials.fails(plain):
        found.traffic = plain
        return
    smaller, needed = found.traffic, []
    for change in variations.changes(found.traffic, trials.kind, trials.subject.settings):
        if trials.needs(change.apply(found.traffic)):
            needed.append(change)
        elif change.simplifies:
            smaller = change.apply(smaller)
    conditions = [change.condition for change in needed]
    _name(trials, found, conditions, all(change.is_setting for change in needed))
    if smaller != found.traffic and trials.fails(smaller):
        found.traffic = smaller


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
        told.append("It also shows in short requests that are sent alone, uncached.")
    return finding.model_copy(
        update={
            "message": " ".join([finding.message, *told, f"The replay sends {size}."]),
            "cause": cause,
            "details": finding.details | {"triggers": [*trigger.conditions]},
        }
    )
