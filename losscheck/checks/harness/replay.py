"""The command or the call that repeats a finding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from losscheck.checks.harness.run import RunOptions
from losscheck.keywords import command_line
from losscheck.report import Finding
from losscheck.subjects.function import Subject


@dataclass(frozen=True)
class Replay:
    command: list[str] | None  # its first words; None if only Python can repeat the check
    call: str  # up to its keywords
    given: Mapping[str, Any]  # the options that are not at their defaults
    last: dict[str, str]  # the command's last flags

    @classmethod
    def of(
        cls, kind: str, subject: Subject, options: RunOptions, against: Subject | None
    ) -> "Replay":
        defaults = RunOptions().to_dict()
        given = {name: v for name, v in options.to_dict().items() if v != defaults[name]}
        in_files = options.baseline is None or Subject(options.baseline).address
        command = None
        if (address := subject.address) and in_files and "shard" not in given:
            command = ["check", address]
        if command is None and options.baseline is not None:
            given["baseline"] = Subject(options.baseline).expression
        last = {"against": against.address or f"FILE.py:{against.label}"} if against else {}
        function = "check_tree_verifier" if kind == "tree" else f"check_{kind}"
        subjects = ", ".join(each.expression for each in (subject, against) if each)
        return cls(command, f"losscheck.{function}({subjects}", given, last)

    def added_to(self, finding: Finding) -> Finding:
        if finding.verdict == "pass":
            return finding
        given = dict(self.given)
        if finding.scenario:
            given |= {"only": [finding.label], "skip": []}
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
