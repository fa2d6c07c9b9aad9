"""Drawing one sample of mutants, and putting each to the oracle, the checks and their rivals."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.mutation import checking
from benchmarks.mutation.forking import in_fork
from benchmarks.mutation.mutants import Copy, Mutant, population, private_copy
from benchmarks.mutation.oracle import Oracle, cases_of
from benchmarks.mutation.results import Record, Results
from benchmarks.mutation.rivals import rivals
from benchmarks.mutation.scope import PARTS
from losscheck.probes import write_probe

QUOTAS = {"sampler": 30, "verifier": 60, "decoder": 50, "engine": 60}  # that change the output

# CPU seconds after which a mutant counts as hung: several times what the original takes.
_FOR_CHECK, _FOR_RIVALS, _FOR_IMPORTS = 400, 30, 5

# Of the slow checks, the scenarios that cover most for their time.
_BROAD = {
    "decode_batch": ("greedy with settings", "greedy ragged batch", "budgets", "ragged batch"),
    "engine": ("logprobs", "stop strings", "mixed batch", "streaming", "prompt logprobs"),
}


@dataclass
class Bench:
    original: Copy
    probe: Path
    oracles: dict[str, Oracle] = field(default_factory=dict)

    @cached_property
    def mutants(self) -> dict[str, Mutant]:
        return {each.name: each for each in population()}

    def screen(self, results: Results) -> None:
        """Draw mutants until the part has its quota of those that change the output."""
        for mutant in self.mutants.values():
            if len(results.wrong()) >= QUOTAS[results.part]:
                break
            wanted = (mutant.sample, PARTS[mutant.subject]) == (results.sample, results.part)
            if wanted and mutant.name not in results.records:
                found = _on(mutant, self._oracle(mutant.subject).judge, _FOR_IMPORTS)
                results.add(mutant.name, subject=mutant.subject, oracle=found)
                if found["outcome"] == "wrong":
                    results.add(mutant.name, change=mutant.change())

    def check(self, record: Record, earlier: list[Record]) -> Record:
        likeliest = _likeliest(record, earlier)
        work = partial(checking.check, record["subject"], probe=self.probe, likeliest=likeliest)
        return self._on(record, work, _FOR_CHECK)

    def rivals(self, record: Record) -> Record:
        work = partial(rivals, record["subject"], original=self.original, probe=self.probe)
        return self._on(record, work, _FOR_RIVALS)

    def _on(self, record: Record, work: Callable[[Copy], Record], seconds: float) -> Record:
        unmutated = record["name"] == record["subject"]
        return _on(None if unmutated else self.mutants[record["name"]], work, seconds)

    def _oracle(self, subject: str) -> Oracle:
        if subject not in self.oracles:
            self.oracles[subject] = Oracle(cases_of(subject, self.probe), self.original)
            self.oracles[subject].prepare()
        return self.oracles[subject]


@contextmanager
def bench() -> Iterator[Bench]:
    with TemporaryDirectory() as folder, private_copy({}) as original:
        probe = write_probe(Path(folder, "probe")).directory
        checking.warm_up(probe)
        gc.freeze()  # or each fork copies the whole heap, at its first collection
        yield Bench(original, probe)


def _on(mutant: Mutant | None, work: Callable[[Copy], Record], seconds: float) -> Record:
    """With no mutant, on a copy of the original."""
    with private_copy({mutant.file: mutant.source()} if mutant else {}) as copy:
        return in_fork(partial(work, copy), seconds)


def _likeliest(record: Record, earlier: list[Record]) -> list[str]:
    """The scenarios that caught other mutants, by how like this one the oracle found those."""

    def signs(each: Record) -> set[str]:
        return {each["name"].rpartition(":")[0], *each.get("oracle", {}).get("changed", ())}

    scores, own = Counter[str](), signs(record)
    for other in earlier:
        found = other.get("check", {})
        if found.get("outcome") == "fail":
            likeness = len(own & signs(other)) / len(own | signs(other))
            scores[found["scenario"]] = max(scores[found["scenario"]], likeness)
    ranked = [scenario for scenario, _ in scores.most_common()]
    return [*ranked[:1], *_BROAD.get(record["subject"], ()), *ranked[1:]]
