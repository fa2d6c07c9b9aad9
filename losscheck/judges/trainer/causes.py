"""The usual reasons for a gap. Each is named only if its pattern alone is found."""

from collections.abc import Collection

import numpy as np

from losscheck.judges.rounding import FAULT_FACTOR, Array
from losscheck.judges.trainer import gaps
from losscheck.judges.trainer.columns import SHIFTS
from losscheck.judges.trainer.evidence import CLEAR, LEAN, growth, usual_size
from losscheck.settings import FILTERS

UNMASKED = "one column has 0.0 for tokens that it did not score: padding or a tool's, with no mask"
TEMPERATURE = "a temperature is applied on one side only: the {}'s logprobs have the lower one"
FILTER = "the {}'s logprobs are taken after a filter such as top-p or top-k, and the {}'s before it"
TEMPERATURE_AND_FILTER = (
    "the {}'s logprobs are taken after the temperature and the filter, and the {}'s before both"
)
GROWS = "the gap grows with position, as when a cache, a window or the position ids differ"
WEIGHTS = "the columns come from other weights, such as stale or quantised ones"

_SIDES = ("sampler", "trainer")
_FEWEST = 10  # tokens, to make a pattern
# Noise gives either sign about half of the time, and a neighbour's value fits a third of the time.
_MOST = 0.8
_NEARLY_ALL = 0.95
_RISE = 2.5  # the median of a hundred gaps is good to a tenth, and real ones drift by a half
_RELATED = 0.5  # the correlation of two columns that describe the same tokens
_RAREST = 0.01  # the share of the tokens that a sharper distribution surely makes less likely


def cause_in(sample: Array, stated: Collection[str], by_model: str | None = None) -> str | None:
    """`stated` names the settings that were on, and `by_model` is the cause that a model shows."""
    strays = sample[sample["excess"] > 1]
    if misplaced := _placeholder(strays) or _shift(strays):
        return misplaced
    if _grows(sample):
        return GROWS
    if any(name.endswith(("penalty", "bias")) for name in stated):  # one side may lack those
        return None
    if by_model:
        return by_model
    found = [*filter(None, [_temperature(sample), _filter(sample, stated), _weights(sample)])]
    return found[0] if len(found) == 1 else None


def _holds(flags: Array, share: float = _MOST) -> bool:
    return len(flags) >= _FEWEST and bool(flags.mean() >= share)


def _placeholder(strays: Array) -> str | None:
    for own, other in (_SIDES, _SIDES[::-1]):
        # A filter gives 0.0 too, but only to a token that was likely anyway.
        if _holds(strays[own] == 0) and np.median(strays[other]) < -1:
            return UNMASKED
    return None


def _shift(strays: Array) -> str | None:
    for place, shift in enumerate(SHIFTS):
        rows = strays[~np.isnan(strays["shifted"][:, place])]
        if _holds(gaps.excess(rows["sampler"], rows["shifted"][:, place], rows["allowance"]) <= 1):
            before = np.abs(rows["trainer"] - rows["sampler"])
            if _holds(np.abs(rows["shifted"][:, place] - rows["sampler"]) < before / 2):
                size = ("one position", "two positions")[abs(shift) - 1]
                way = "later" if shift > 0 else "earlier"
                return f"the columns are shifted by {size}: the trainer's values come {way}"
    return None


def _grows(sample: Array) -> bool:
    sizes = growth(sample)
    return bool(sizes) and sizes[-1] > max(_RISE * sizes[0], 1) and sizes[-1] > max(sizes[:2])


def _clear(sample: Array) -> Array:
    """The gaps, trainer less sampler, that have a sign of their own."""
    clear = gaps.scaled(sample["sampler"], sample["trainer"], sample["allowance"]) > CLEAR
    return (sample["trainer"] - sample["sampler"])[clear]


def _temperature(sample: Array) -> str | None:
    """A lower temperature raises each token that has half of the mass, and lowers the rarest."""
    lower = np.minimum(sample["sampler"], sample["trainer"])
    likely = sample[(lower >= min(np.log(0.5), np.quantile(lower, 0.9))) & (lower < np.log(0.99))]
    for sharp, flat in (_SIDES, _SIDES[::-1]):
        rare = sample[np.argsort(sample[sharp])[: max(_FEWEST, int(_RAREST * len(sample)))]]
        if _holds(likely[sharp] > likely[flat]) and _holds(rare[sharp] < rare[flat]):
            raised = _clear(likely) * (1 if sharp == "trainer" else -1) > 0
            if len(raised) < _FEWEST or _holds(raised, _NEARLY_ALL):
                return TEMPERATURE.format(sharp)
    return None


def _filter(sample: Array, stated: Collection[str]) -> str | None:
    """A filter raises every token that it keeps, and a certain one least of all."""
    if "temperature" in stated and {*stated}.isdisjoint(FILTERS):
        return None
    for after, before in (_SIDES, _SIDES[::-1]):
        rise = sample[after] - sample[before]
        order = np.argsort(sample[after] + sample[before])
        rare, likely = (rise[part] for part in np.array_split(order, 10)[::9])
        clear = _clear(sample) * (1 if after == "trainer" else -1)
        one_way = _holds(clear > 0, _NEARLY_ALL) and len(rare) >= _FEWEST
        rarest = rise[np.argsort(sample[after])[: len(rare)]]
        broad = np.median(rarest) > LEAN * np.median(sample["allowance"])
        if one_way and broad and np.quantile(likely, 0.1) < _MOST * np.median(rare):
            return FILTER.format(after, before)
    return None


def _weights(sample: Array) -> str | None:
    """Other weights move most tokens, either way, at every position, yet keep their order."""
    sizes = growth(sample)
    if not sizes or max(sizes) > FAULT_FACTOR * min(sizes) or usual_size(sample) < CLEAR:
        return None
    lower = np.minimum(sample["sampler"], sample["trainer"])
    likely = _clear(sample[lower >= np.quantile(lower, 0.75)])
    either_way = _holds(likely > 0, 1 - _MOST) and _holds(likely < 0, 1 - _MOST)
    return WEIGHTS if either_way and _correlation(sample) > _RELATED else None


def _correlation(sample: Array) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(sample["sampler"], sample["trainer"])[0, 1])
