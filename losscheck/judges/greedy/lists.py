"""A subject's own top logprobs, and whether they can stand in for a model."""

import math
from collections.abc import Iterable, Iterator, Mapping

from losscheck.judges.greedy.outputs import greedy_settings
from losscheck.judges.greedy.pairing import first_difference
from losscheck.transcript import Generation

TopList = Mapping[int, float]

_MASKED = -9999  # vLLM's stand-in for -inf; a list taken after a greedy sampler is full of it
_SLACK = 0.02  # logprobs that were stored in bfloat16 can add up to this much over 1
_CONTENDERS = 3
_GRIDS = (2.0, 1.0, 0.5, 0.25)  # bfloat16's steps, for logits from 512 down to 32
_LEAST_FOR_A_GRID = 3  # distinct values; fewer lie on a grid by chance


def usable_lists(generation: Generation) -> dict[int, TopList]:
    """The lists by position. None if one contradicts the output, which `logprobs` reports."""
    tokens, lists = generation.token_ids or [], generation.top_logprobs or []
    values = generation.logprobs or [None] * len(tokens)
    aligned = generation.output_is_exact and len(tokens) == len(lists) == len(values)
    if not aligned or greedy_settings(generation).reshapes_logits:
        return {}
    usable: dict[int, TopList] = {}
    for index, (token, value, given) in enumerate(zip(tokens, values, lists, strict=True)):
        listed = {one: logprob for one, logprob in (given or {}).items() if logprob > _MASKED}
        if len(listed) < 2 or not generation.is_sampled(index):
            continue
        if not _consistent(token, value, listed):
            return {}
        usable[index] = listed
    return usable


def margin_shifts(first: Generation, second: Generation) -> Iterator[float]:
    """How far the margins among the best few tokens differ between two runs on one prefix."""
    parted = first_difference(first.token_ids or [], second.token_ids or [])
    others = usable_lists(second)
    for index, listed in usable_lists(first).items():
        if index in others and (parted is None or index <= parted):
            shared = sorted(listed.keys() & others[index].keys(), key=lambda t: -listed[t])
            shifts = [listed[token] - others[index][token] for token in shared[:_CONTENDERS]]
            yield from (abs(shift - shifts[0]) for shift in shifts[1:])


def grid_of(listed: TopList) -> float:
    """The coarse step that these logits were stored in, or 0. Differences of logprobs show it."""
    gaps = {max(listed.values()) - value for value in listed.values()}
    if len(gaps) < _LEAST_FOR_A_GRID:
        return 0.0
    fitting = (grid for grid in _GRIDS if all(abs(math.remainder(g, grid)) < 1e-3 for g in gaps))
    return next(fitting, 0.0)


def coarsest_grid(generations: Iterable[Generation]) -> float:
    lists = (entry for line in generations for entry in line.top_logprobs or () if entry)
    return max(map(grid_of, lists), default=0.0)


def _consistent(token: int, value: float | None, listed: TopList) -> bool:
    if max(listed.values()) > _SLACK or sum(map(math.exp, listed.values())) > 1 + _SLACK:
        return False
    if token in listed:
        return value is None or abs(value - listed[token]) <= _SLACK
    return value is not None and value <= min(listed.values()) + _SLACK
