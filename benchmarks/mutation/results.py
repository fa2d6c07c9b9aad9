"""Results on disk, a line for each as it comes, so that a run that is cut short resumes."""

import json
from itertools import accumulate
from typing import Any

from benchmarks.common import ROOT

FOLDER = ROOT / "build" / "mutation"

# The checks were extended for survivors among these first mutants of the fresh sample too.
SPENT = {"verifier": 60}

Record = dict[str, Any]


class Results:
    """By mutant of one sample and part, what each stage found."""

    def __init__(self, sample: str, part: str) -> None:
        self.sample, self.part, self.path = sample, part, FOLDER / sample / f"{part}.jsonl"
        self.records: dict[str, Record] = {}
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            self._take(json.loads(line))

    def add(self, name: str, **stages: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps({"name": name, **stages}) + "\n")
        self._take({"name": name, **stages})

    def screened(self) -> list[Record]:
        """In the order drawn, from the first that no check was written for."""
        drawn = [each for each in self.records.values() if "oracle" in each]
        spent = SPENT.get(self.part, 0) if self.sample == "fresh" else 0
        wrong = (each["oracle"]["outcome"] == "wrong" for each in drawn)
        before = accumulate(wrong, initial=0)
        return [each for each, count in zip(drawn, before, strict=False) if count >= spent]

    def wrong(self) -> list[Record]:
        """The mutants that silently change the output."""
        return [each for each in self.screened() if each["oracle"]["outcome"] == "wrong"]

    def checked(self) -> list[Record]:
        return [each for each in self.records.values() if "check" in each]

    def controls(self) -> list[Record]:
        return [each for each in self.checked() if "oracle" not in each]

    def _take(self, line: Record) -> None:
        self.records.setdefault(line["name"], {}).update(line)
