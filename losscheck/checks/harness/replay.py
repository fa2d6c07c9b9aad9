"""The command or the call that repeats a finding."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from losscheck.checks.harness.run import RunOptions
from losscheck.keywords import command_line
from losscheck.report import Finding
from losscheck.subjects.function import Subject

_UNNAMED = re.compile(r"<lambda>|=\.\.\.")  # also a partial that has bound an object


@dataclass(frozen=True)
class Replay:
    command: list[str] | None  # its first words; None if only Python can repeat the check
    call: str | None  # up to its keywords; None if a function has no name, as a lambda has none
    given: Mapping[str, Any]  # the options that are not at their defaults
    last: dict[str, str]  # the command's last flags
    labels: Collection[str]  # what `only` takes

    @classmethod
    def of(
        cls,
        kind: str,
        subject: Subject,
        options: RunOptions,
        against: Subject | None,
        labels: Collection[str],
    ) -> "Replay":
        defaults = RunOptions().to_dict()
        given = {name: v for name, v in options.to_dict().items() if v != defaults[name]}
        baseline = None if options.baseline is None else Subject(options.baseline)
        functions = [each for each in (subject, against, baseline) if each]
        in_files = all(each.address for each in functions)
        command = None
        if (address := subject.address) and in_files and "shard" not in given:
            command = ["check", address]
        if command is None and baseline:
            given["baseline"] = baseline.expression
        last = {"against": against.address} if against and against.address else {}
        function = "check_tree_verifier" if kind == "tree" else f"check_{kind}"
        subjects = ", ".join(each.expression for each in (subject, against) if each)
        named = not any(_UNNAMED.search(each.expression) for each in functions)
        call = f"losscheck.{function}({subjects}" if named else None
        return cls(command, call, given, last, labels)

    def added_to(self, finding: Finding) -> Finding:
        if finding.verdict == "pass" or not (self.command or self.call):
            return finding
        given = dict(self.given)
        for label in (f"all[{finding.scenario}]", finding.label):  # the narrowest that it takes
            if label in self.labels:
                given |= {"only": [label], "skip": []}
        given.setdefault("seed", 0)
        if self.command:
            replay = command_line(self.command, _as_flags(given) | self.last)
        else:
            shown = {name: v if name == "baseline" else repr(v) for name, v in given.items()}
            keywords = (
                f"{name}={value}"
                for name, value in shown.items()
                if given[name] != [] or name == "settings"
            )
            replay = f"{self.call}, {', '.join(keywords)})"
        return finding.model_copy(update={"replay": replay})


def _as_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """`batched=False` is `--unbatched`."""
    if "settings" in given:
        given = {**given, "settings": ",".join(given["settings"])}
    return dict((f"un{name}", True) if v is False else (name, v) for name, v in given.items())
