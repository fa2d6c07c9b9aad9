"""The keywords that every check takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from losscheck.errors import UsageError
from losscheck.report import CHECK_NAMES
from losscheck.stats.sequential import RISK

METHODS = ("auto", "exact", "sample")

# A float32 softmax and a few divisions move a distribution by about 2e-7 in total variation. 1e-5
# leaves fifty times that for longer chains of arithmetic.
FLOAT32_TOLERANCE = 1e-5

DEFAULT_RESOLUTION = 0.05

# So many right tokens in a row rule out a share of wrong ones at the default resolution, with the
# confidence of every other pass: 135.
LEAST_TOKENS = math.ceil(math.log(RISK) / math.log1p(-DEFAULT_RESOLUTION))


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int = 0
    alpha: float = 1e-6  # the chance of a false "fail", for the whole report
    tolerance: float | None = None  # the TV put down to rounding; by default, derived from dtype
    resolution: float | None = None  # the TV that a pass rules out; by default 0.05 or finer
    dtype: Any = None
    device: Any = "auto"
    method: str = "auto"
    only: str | Sequence[str] | None = None
    skip: str | Sequence[str] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral):
            raise UsageError(f"seed must be a whole number, not {self.seed!r}")
        if not (isinstance(self.alpha, Real) and 0 < self.alpha < 1):
            raise UsageError(f"alpha must be above 0 and below 1, not {self.alpha!r}")
        tolerance, resolution = self.tolerance, self.resolution
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
            raise UsageError(f"tolerance must be at least 0 and below 1, not {tolerance!r}")
        if resolution is not None and not (isinstance(resolution, Real) and 0 < resolution < 1):
            raise UsageError(f"resolution must be above 0 and below 1, not {resolution!r}")
        if self.method not in METHODS:
            raise UsageError(f"unknown method {self.method!r}; known: {', '.join(METHODS)}")
        for name in (*names_in(self.only), *names_in(self.skip)):
            if not isinstance(name, str) or name.partition("[")[0] not in (*CHECK_NAMES, "all"):
                raise UsageError(f"unknown check {name!r}; known: {', '.join(CHECK_NAMES)}")

    def selects(self, check: str, scenario: str = "") -> bool:
        """Whether `only` and `skip` let it run.

        They hold names of the form `check`, `check[scenario]` or `all[scenario]`.
        """
        names = {check, f"{check}[{scenario}]", f"all[{scenario}]"}
        only = names_in(self.only)
        return (not only or not names.isdisjoint(only)) and names.isdisjoint(names_in(self.skip))

    def labels(self, scenario: str, checks: Sequence[str]) -> list[str]:
        """Values for `only` that run just the selected `checks` of one scenario."""
        wanted = [check for check in checks if self.selects(check, scenario)]
        return [f"{check}[{scenario}]" for check in (["all"] if wanted == [*checks] else wanted)]

    def to_dict(self) -> dict[str, Any]:
        """The options as they go into a report."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return values | {
            "seed": int(self.seed),
            "dtype": self.dtype and str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "only": names_in(self.only),
            "skip": names_in(self.skip),
        }


def names_in(selection: str | Sequence[str] | None) -> list[str]:
    return [selection] if isinstance(selection, str) else list(selection or ())


def require_alike(shards: Sequence[Mapping[str, Any]]) -> None:
    """Refuse shards that differ in anything but their number and their device."""
    names = {name for shard in shards for name in shard} - {"shard", "device"}
    if differing := [n for n in sorted(names) if any(s.get(n) != shards[0].get(n) for s in shards)]:
        raise UsageError(f"the shards differ in their {' and '.join(differing)}")
