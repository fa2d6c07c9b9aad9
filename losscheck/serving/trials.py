"""Sending failed traffic again, with new prompts and seeds, and judging it for the same fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from losscheck.report import worst
from losscheck.serving.judging import judge
from losscheck.serving.sizes import SHORT_PROMPT
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.variations import Traffic, requests_in
from losscheck.serving.workload import Budget, Workload
from losscheck.subjects.source import SEEDS, Request
from losscheck.subjects.waves import Wave

TRIES = 3
# The fault is proven already, so a trial needs less evidence. A hundred trials err once in a
# thousand runs, and the last three would all have to.
_ALPHA = 1e-5
_LONGEST_TAIL = 3  # tokens of its own that a conversation's turn adds to the output before it


class SearchEnded(Exception):
    """Nothing more can be learned; the message says why."""


class ServerTrials:
    def __init__(
        self, subject: ServerUnderTest, kind: Sequence[str], budget: Budget, alpha: float
    ) -> None:
        self.subject, self.kind, self.left = subject, kind, budget
        # Half as much evidence again as a replay needs, so that it fails with other draws too.
        self._clear_alpha = alpha**1.5
        self.rounds = 1  # how often one try sends the traffic, each time with new prompts
        self.clearest: Traffic = []  # as it was sent: the cheapest that failed clearly
        self.preempted = False  # whether the server counted a preemption in the last trial
        self.failed_unpreempted = False
        self._count, self._cancelled = 0, True

    def fails(self, traffic: Traffic, tries: int = 1) -> bool:
        """Whether it fails in so many tries, which are judged together."""
        return self._verdict(traffic, tries, _ALPHA) == "fail"

    def fails_clearly(self, traffic: Traffic) -> bool:
        return self._verdict(traffic, 1, self._clear_alpha) == "fail"

    def is_clean(self, traffic: Traffic, tries: int = TRIES) -> bool:
        """With no hint either: a change may leave the fault, and only make it harder to see."""
        return self._verdict(traffic, tries, _ALPHA) == "pass"

    def _verdict(self, traffic: Traffic, tries: int, alpha: float) -> str:
        exchanges, verdict = [], "pass"
        for _ in range(tries):
            watch = self.subject.server.watch()
            loads = [self._send(traffic) for _ in range(self.rounds)]
            exchanges += [each for load in loads for each in load.exchanges]
            results = judge(self.subject, "", exchanges, alpha)
            if 2 * sum(not each.generation.failure for each in exchanges) < len(exchanges):
                raise SearchEnded("the server did not answer a trial")
            found = [each.verdict for each in results.findings if each.check in self.kind]
            self.preempted = bool(watch.gained().preempted)
            if (verdict := worst([*found, "pass"])) == "fail":
                self.failed_unpreempted |= not self.preempted
                if alpha == self._clear_alpha:
                    self.clearest = [wave for load in loads for wave in load.waves]
                break
        return verdict

    def _send(self, traffic: Traffic) -> Workload:
        cancels = any(request.cancel for request in requests_in(traffic))
        if self._cancelled and not cancels:  # these take whatever a cancelled request left behind
            load = self._workload(Budget(32, 64))
            load.send([load.request(8, 4, temperature=0) for _ in range(8)])
        self._cancelled = cancels
        load = self._workload(Budget.of(requests_in(traffic)))
        for wave in _renewed(traffic, load):
            load.send_wave(wave)
        return load

    def _workload(self, cost: Budget) -> Workload:
        if not self.left.covers(cost):
            raise SearchEnded("its budget ran out")
        self.left, self._count = self.left - cost, self._count + 1
        return Workload(self.subject, cost, f"{self.kind[0]} trial {self._count}")


def _renewed(traffic: Traffic, load: Workload) -> Iterator[Wave]:
    """Each wave with new seeds and new prompts, so that no trial meets what another has cached.

    Prompts that may be cached share as much as they did, since one permutation renames their
    tokens. One that went on from an earlier prompt goes on from that prompt's new output.
    Short sampled prompts that were equal stay so, since their outputs must not be.
    """
    marks = {*load.subject.start, *load.subject.eos_switch}
    used = sorted({*load.subject.material} - marks)
    renamed = dict(zip(used, load.rng.sample(used, len(used)), strict=True))
    # Each old prompt, and all that its new one led to.
    earlier: list[tuple[list[int], list[int]]] = []
    same: dict[tuple[int, ...], list[int]] = {}

    def prompt(request: Request) -> list[int]:
        old = request.prompt_token_ids or []
        if not request.cache:
            drawn = zip(old, load.tokens(len(old)), strict=True)
            ids = [token if token in marks else new for token, new in drawn]
            repeats_tell = len(old) < SHORT_PROMPT and not request.settings.greedy
            return same.setdefault(tuple(old), ids) if repeats_tell else ids
        ids, room = [renamed.get(token, token) for token in old], len(old) - _LONGEST_TAIL
        for start, said in reversed(earlier):
            if len(start) < room and old[: len(start)] == start:
                return said[:room] + ids[min(len(said), room) :]
        return ids

    def renew(request: Request) -> Request:
        made = load.request(prompt(request), request.max_new_tokens)
        seed = None if request.seed is None else load.rng.randrange(SEEDS)
        return replace(
            request, prompt_token_ids=made.prompt_token_ids, prompt=made.prompt, seed=seed
        )

    for wave in traffic:
        first = len(load.exchanges)
        yield Wave([*map(renew, wave.requests)], wave.concurrency)
        asked = (request for request in wave.requests for _ in range(request.n))
        for old, new in zip(asked, load.exchanges[first:], strict=True):
            said = [*(new.request.prompt_token_ids or ()), *(new.generation.token_ids or ())]
            earlier += [(old.prompt_token_ids or [], said)] if old.cache else []
