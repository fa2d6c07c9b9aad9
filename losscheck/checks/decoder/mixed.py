"""Batches whose rows have their own settings, budgets and seeds, arrive late and leave early."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from losscheck.checks.decoder import long, row_seeds
from losscheck.checks.decoder.builder import Builder
from losscheck.checks.decoder.calling import FRESH, Decoder, DecoderCase, RowFields
from losscheck.checks.decoder.cases import (
    FAIR,
    GOOD,
    IDENTICAL,
    MILD,
    STRONG,
    CaseFactory,
    ragged_prompts,
    values_of,
)
from losscheck.checks.harness.run import Scenario
from losscheck.report import Finding
from losscheck.settings import PENALTIES, Settings

_VOCABULARY = 16
_BUDGETS = (1, 2, 3, 5, 8, 11, 14, 17, 20, 24)
_LATEST = 8  # the last step at which a request arrives
# Rows, and drafts. The largest batch is more than the 32 slots that a small engine has.
_SHAPES = ((2, 1), (2, 3), (3, 2), (5, 4), (8, 3), (35, 2))
# Another row's settings move a token's distribution by 0.2 or more, which 500 tokens show.
_TOKENS_A_KIND = 500
_GREEDY, _COLD = {"temperature": 0.0}, {"temperature": 0.5}

_SHAPING: Sequence[Mapping[str, Any]] = (
    {},
    STRONG["logit_bias"],
    {"logit_bias": {4: 2.0, 0: -2.0}},
    *(STRONG[name] for name in PENALTIES),
    {"eos_token_ids": [2, 7], "min_new_tokens": 6},
    {"eos_token_ids": [5]},
    {"stop_sequences": [[3], [4, 9]]},
)
_SAMPLING: Sequence[Mapping[str, Any]] = (
    *(_GREEDY, _COLD, {"temperature": 2.0}),
    *({"top_k": 2}, {"top_k": 7}, {"top_p": 0.5}, {"top_p": 0.85}, {"min_p": 0.4}),
)


class MixedScenarios(Builder):
    """For a subject that names `requests`."""

    def __iter__(self) -> Iterator[Scenario]:
        factory = self.factory
        if _own(factory, _GREEDY).greedy:
            yield self._mixed("greedy mixed settings", "greedy", rows_for(factory, False))
        if not factory.samples:
            return
        seeds = "seed" in factory.subject.carried
        if seeds:
            case = factory.case(_VOCABULARY, 16, 3, IDENTICAL, scale=0.5)
            judge = functools.partial(row_seeds.judge, case=case, greedy=_own(factory, _GREEDY))
            yield self._scenario("seeds in a batch", ("seeding",), judge)
        if self.baseline is not None:
            return
        yield self._mixed("mixed settings", "distribution", rows_for(factory, True))
        if seeds:
            kinds = _distinct(_own(factory, values) for values in ({}, _COLD, _GREEDY))
            rows = [{"settings": each, "seed": seed} for each in kinds for seed in (FRESH, None)]
            yield self._mixed("seeded and unseeded", "distribution", rows)

    def _mixed(self, name: str, check: str, rows: Sequence[RowFields]) -> Scenario:
        def cases(rng: np.random.Generator) -> list[DecoderCase]:
            shapes = _SHAPES * (3 if check == "greedy" else 1)  # one round is all that greedy takes
            return [mixed_batch(self.factory, rng, rows, *shape) for shape in shapes]

        scenario = self._batched(name, check, cases)
        if self.baseline is not None:
            return scenario

        def judge(decoder: Decoder) -> Iterable[Finding]:
            if any(row.get("seed", FRESH) is None for row in rows):
                row_seeds.require_unseeded(decoder, self.factory.case(4, 2, 1))
            least, cause = _TOKENS_A_KIND * len(rows), functools.partial(_cause, cases, rows)
            return long.judge_ragged(decoder, cases, check, least, cause)

        return self._scenario(name, scenario.checks, judge)


def rows_for(factory: CaseFactory, sampled: bool) -> list[RowFields]:
    """The kinds of row that the subject takes. Beside sampled ones, some are greedy."""
    everything = values_of(MILD, factory.settings)
    every = (*_SHAPING, everything)
    kinds = (
        (*every, *_SAMPLING, everything | _GREEDY) if sampled else [{**v, **_GREEDY} for v in every]
    )
    return [{"settings": each} for each in _distinct(_own(factory, values) for values in kinds)]


def mixed_batch(
    factory: CaseFactory,
    rng: np.random.Generator,
    kinds: Sequence[RowFields],
    size: int,
    drafts: int,
) -> DecoderCase:
    """`size` rows of these kinds. Its own settings hold all that any row has."""
    noise = GOOD if drafts > 2 else FAIR
    prompts = ragged_prompts(rng, _VOCABULARY, size)
    prompts[-1] = prompts[int(rng.integers(size))]  # one prompt may come with two sets of settings
    case = factory.case(_VOCABULARY, max(_BUDGETS), drafts, noise, {}, prompts)
    arrivals = np.sort(rng.integers(-_LATEST, _LATEST + 1, size)).clip(min=0)
    chosen = np.resize(rng.permutation(len(kinds)), size).tolist()
    rows = [
        {**kinds[kind], "arrival": int(arrival - arrivals[0])}
        for kind, arrival in zip(chosen, arrivals, strict=True)
    ]
    if "max_new_tokens" in factory.subject.carried:
        rows = [row | {"max_new_tokens": int(rng.choice(_BUDGETS))} for row in rows]
    fullest = {name: v for kind in kinds for name, v in kind["settings"].active().items()}
    temperatures = [kind["settings"].temperature for kind in kinds]
    fullest["temperature"] = min(filter(None, temperatures), default=0.0)  # it stretches rounding
    return replace(case, settings=Settings.from_mapping(fullest), rows=tuple(rows))


def _own(factory: CaseFactory, values: Mapping[str, Any]) -> Settings:
    """Those of `values` that requests carry. A setting that the subject names is for the call."""
    own = {name: value for name, value in values.items() if name in factory.subject.carried}
    return factory.case(_VOCABULARY, 1, 1, values=own).settings


def _distinct(kinds: Iterable[Settings]) -> list[Settings]:
    return list({repr(each): each for each in kinds}.values())


def _cause(cases: long.Cases, kinds: Sequence[RowFields], fails: long.Fails) -> str | None:
    """What must differ between the rows, given that each is right alone."""

    def changed(change: Callable[[DecoderCase, RowFields], RowFields]) -> long.Cases:
        return lambda rng: [
            replace(case, rows=tuple({**row, **change(case, row)} for row in case.rows))
            for case in cases(rng)
        ]

    def like_the_first(case: DecoderCase, _: RowFields) -> RowFields:
        return {"settings": case.row(0).settings, "seed": case.row(0).seed}

    def only(name: str, case: DecoderCase, row: RowFields) -> RowFields:
        own = {name: getattr(row["settings"], name)} if name != "seed" else {}
        seed = row.get("seed", FRESH) if name == "seed" else FRESH
        return {"settings": replace(common, **own), "seed": seed}

    if fails(changed(like_the_first), 4 * _TOKENS_A_KIND):
        return "rows that share a call, even with equal settings: each is right when it is alone."
    values = [kind["settings"].to_dict() for kind in kinds]
    names = [name for name in values[0] if any(each[name] != values[0][name] for each in values)]
    common = Settings.from_mapping({n: v for n, v in values[0].items() if n not in names})
    names += ["seed"] * any("seed" in kind for kind in kinds)
    enough = [n for n in names if fails(changed(functools.partial(only, n)), _TOKENS_A_KIND)]
    what = " or ".join("having a seed" if name == "seed" else name for name in enough)
    return (
        f"the rows of a batch differ in {what or 'their settings'}: each is right alone, and "
        "beside rows like itself."
    )
