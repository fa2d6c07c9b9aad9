"""Races: the argmax of independent noise, as in Gumbel-max and `argmax(p / exponential)`.

If E_i are independent standard exponentials, the smallest E_i / w_i is the i-th with probability
w_i / sum(w), and the rest then finish in an order that is a race of its own. Every race that we
model is a monotone function of E_i / w_i, the same function for every runner.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from losscheck.exact.noise import Noise, Steps, boundary
from losscheck.exact.path import Path

# The most that guards (`+ 1e-20`, clamps) and rounding may move one race, in total variation.
MAX_ERROR = 4e-6
_NOT_A_RACE = "noise is ranked in a way that is not a Gumbel or exponential race"
_REUSED = "noise is reused: it enters an argmax after an earlier look at it"


class NoiseForm(NamedTuple):
    """Noise written as `scale * g + shift`, where `kind` names g."""

    kind: str  # "U", "E", "1/E", "log E", or "exp" for exp(scale * E)
    scale: float
    shift: float
    slack: float  # the share of the draw's range that guards have moved
    blur: float  # the rounding step, relative to the spread of the noise


@lru_cache(maxsize=1 << 14)
def _form(size: int, steps: Steps) -> NoiseForm | None:
    kind, scale, shift, slack, blur = "U", 1.0, 0.0, 0.0, 0.0
    for index, (name, constant, precision) in enumerate(steps):
        single = precision is np.float32
        if name in ("maximum", "minimum"):
            clipped = "lt" if name == "maximum" else "gt"
            cut, before = boundary(size, steps[:index], clipped, constant, precision)
            slack += (cut if before else size - cut) / size
        elif name == "cast":
            pass
        elif kind == "exp":
            if name != "log":
                return None
            kind = "E"
        elif name == "add":
            shift += constant
        elif name in ("mul", "div"):
            factor = constant if name == "mul" else 1 / constant if constant else math.inf
            scale, shift = scale * factor, shift * factor
        else:
            shift += name == "log1p"
            if kind == "U" and scale < 0 < shift:  # 1 - U is uniform too
                scale, shift = -scale, shift + scale
            slack += abs(shift / scale)
            reshaped = _reshape(kind, scale, name, constant)
            if reshaped is None:
                return None
            kind, scale, shift = reshaped
        if not (1e-300 < abs(scale) < 1e300 and math.isfinite(shift)):
            return None
        if kind == "exp":  # the chance that it underflows
            blur = max(blur, math.exp((87 if single else 708) / -abs(scale)))
        elif single and not 1e-30 < abs(scale) < 1e30:
            blur = 1.0
        else:
            blur = max(blur, abs(shift / scale) * (2.0**-23 if single else 2.0**-52))
    return NoiseForm(kind, scale, shift, slack, blur)


def _reshape(
    kind: str, scale: float, name: str, constant: float
) -> tuple[str, float, float] | None:
    """The form of `name(scale * g)`."""
    if name == "rdiv" and kind in ("E", "1/E"):
        return "1/E" if kind == "E" else "E", constant / scale, 0.0
    if name == "exp" and kind == "E" and scale < 0:
        return "exp", scale, 0.0
    if name == "pow" and kind == "U" and abs(scale - 1) < 1e-9 and constant > 0:
        return "exp", -constant, 0.0
    if name in ("log", "log1p") and scale > 0 and kind != "log E":
        after, sign = {"U": ("E", -1.0), "E": ("log E", 1.0), "1/E": ("log E", -1.0)}[kind]
        return after, sign, math.log(scale)
    return None


def _log_weight(form: NoiseForm) -> float:
    if form.kind == "log E":
        return -form.shift / form.scale
    return math.log(abs(form.scale)) * (1 if form.kind == "1/E" else -1)


def _winner_is_largest(form: NoiseForm) -> bool:
    return (form.scale > 0) == (form.kind == "1/E")


def _forms(path: Path, runners: Sequence[Noise]) -> list[NoiseForm]:
    forms = [form for runner in runners if (form := _form(runner.draw.size, runner.steps))]
    if len(forms) < len(runners):
        path.refuse(_NOT_A_RACE)
    return forms


def _log_weights(path: Path, runners: Sequence[Noise], largest: bool) -> list[float]:
    forms = _forms(path, runners)
    first = forms[0]
    error = sum(form.slack for form in forms)
    if all(runner.steps == runners[0].steps and not runner.draw.won for runner in runners):
        logs = [0.0] * len(runners)  # by symmetry, whatever the function
    else:
        logs = []
        for runner, form in zip(runners, forms, strict=True):
            if form.kind != first.kind or form.kind == "U" or _winner_is_largest(form) != largest:
                path.refuse(_NOT_A_RACE)
            gap = form.scale - first.scale if form.kind == "log E" else form.shift - first.shift
            if abs(gap) > 1e-6 * min(abs(form.scale), abs(first.scale)):
                path.refuse(_NOT_A_RACE)
            logs.append(runner.draw.won[1] if runner.draw.won else _log_weight(form))
    weights = _exponentiate(logs)
    total = sum(weights)
    blur = [form.blur for form in forms]
    # Two runners tie with a chance of about blur * p_i * p_j, and half of the ties go wrong.
    error += sum(b * w * (total - w) for b, w in zip(blur, weights, strict=True)) / total**2 / 2
    if error > MAX_ERROR:
        path.refuse(f"clamps or rounding distort the noise of an argmax by up to {error:.1e}")
    return logs


def _exponentiate(logs: Sequence[float]) -> list[float]:
    top = max(logs)
    return [math.exp(log - top) for log in logs]


def _enter(path: Path, runners: Sequence[Noise], race: object) -> None:
    """Consume the runners' draws, which must be distinct and unseen."""
    if len({id(runner.draw) for runner in runners}) < len(runners):
        path.refuse("one noise value is shared by several entries of an argmax")
    for runner in runners:
        draw = runner.draw
        if draw.narrowed or draw.race not in (None, race):
            path.refuse(_REUSED)
        if draw.won is not None and draw.won[0] != runner.steps:
            path.refuse(_REUSED)
        draw.race = race


class NoiseOrder:
    """The order of a row of noise and numbers. Each place is decided only when it is asked for."""

    def __init__(
        self, path: Path, row: Sequence[Noise | float], *, largest: bool, first_wins_ties: bool
    ) -> None:
        self.path = path
        self.row = row
        self.largest = largest
        self.first_wins_ties = first_wins_ties
        self.order: list[int] = []

    def place(self, rank: int) -> int:
        """The index of the entry that finishes in place `rank`."""
        while len(self.order) <= rank:
            self.order.append(self._next())
        return self.order[rank]

    def _next(self) -> int:
        spans = {}
        for index, entry in enumerate(self.row):
            if index not in self.order:
                low, high = entry.span if isinstance(entry, Noise) else (entry, entry)
                if low != low:
                    self.path.refuse("an argmax over noise meets NaN")
                spans[index] = (low, high) if self.largest else (-high, -low)
        floor = max(low for low, _ in spans.values())
        contenders = [index for index, (_, high) in spans.items() if high >= floor]
        runners = [entry for index in contenders if isinstance(entry := self.row[index], Noise)]
        if len(contenders) == 1 or (not runners and self.first_wins_ties):
            return contenders[0]
        if not runners:
            self.path.refuse("a top-k or sort over noise reaches entries that tie")
        if len(runners) < len(contenders):
            self.path.refuse(_NOT_A_RACE)
        _enter(self.path, runners, self)
        weights = _exponentiate(_log_weights(self.path, runners, self.largest))
        return contenders[self.path.draw(weights)]


def exceeds(left: Noise, right: Noise) -> bool:
    """Decide `left > right`. The winner may race on, as it does in Python's `max`.

    The smaller of two exponentials is exponential with the summed rate, whichever of them it is.
    """
    path, runners = left.draw.path, (left, right)
    forms = _forms(path, runners)
    largest = _winner_is_largest(forms[0])
    _enter(path, runners, object())
    logs = _log_weights(path, runners, largest)
    index = path.draw(_exponentiate(logs))
    if forms[0].kind != "U":
        if left.steps == right.steps and not (left.draw.won or right.draw.won):
            logs = [_log_weight(forms[0])] * 2
        winner = runners[index]
        winner.draw.race = None
        winner.draw.won = (winner.steps, float(np.logaddexp.reduce(logs)))
    return (index == 0) == largest
