"""An entry of the catalogue, and the words that several of its kinds share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from losscheck.report import Finding

PLAIN = "distribution[plain]"
FROM_P = "drawn from p, not from max(p - q, 0)"
LEAK = "accepted without a fair test"
SHARED = "the rows of a batch share a coin or a noise vector"


@dataclass(frozen=True)
class Fault:
    mechanism: str
    subject: Callable[..., Any]
    caught_by: str  # one finding that must show it; others may too
    verdict: str = "fail"
    # What the subject is, and never how hard to look.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Words of the cause that the finding must name. None: it must name no cause.
    cause: str | None = field(default=None, kw_only=True)
    # What else the fault needs. A finding that names any other condition is wrong.
    needs: tuple[str, ...] = field(default=(), kw_only=True)

    def is_explained_by(self, finding: Finding) -> bool:
        if self.cause is None or finding.cause is None:
            return self.cause == finding.cause
        named: Any = finding.details.get("triggers", ())
        true = (each in self.needs or each in self.cause for each in named)
        return self.cause in finding.cause and all(true)
