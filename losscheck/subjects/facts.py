"""What a report records of its subject's engine, for comparing one run with the next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from losscheck.transcript import Generation


class EngineFacts(NamedTuple):
    """Each is a field of `Report`, and None where the subject does not tell."""

    engine: str | None = None
    engine_version: str | None = None
    acceptance_rate: float | None = None


@dataclass
class DraftTally:
    """Over the generations that count both their draft tokens and those accepted."""

    drafted: int = 0
    accepted: int = 0

    def add(self, generation: Generation) -> Generation:
        if generation.drafted and generation.accepted is not None:
            self.drafted += generation.drafted
            self.accepted += generation.accepted
        return generation

    @property
    def rate(self) -> float | None:
        return acceptance_rate(self.drafted, self.accepted)


def acceptance_rate(drafted: int | None, accepted: int | None) -> float | None:
    return accepted / drafted if drafted and accepted is not None else None


def facts_of(source: Any) -> dict[str, Any]:
    """As keywords of `Report`. A user's own source need not have `engine_facts`."""
    return getattr(source, "engine_facts", EngineFacts)()._asdict()
