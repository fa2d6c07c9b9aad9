"""The judge's sums: adding, saving, and names that are mistyped."""

import json
import math

import numpy as np
import pytest

from losscheck.errors import UsageError
from losscheck.judges.judge import merge
from losscheck.judges.sums import Example, Occurrences
from losscheck.judges.totals import BetTotals, CandidateTotals, SampledTotals, Totals
from tests.judges.toys import judge, sampled


def test_a_mistyped_name_is_an_error():
    totals = Totals()
    with pytest.raises(AttributeError):
        _ = totals.structure.valeus
    with pytest.raises(AttributeError):
        totals.ranks.tide = 1
    with pytest.raises(KeyError):
        totals.skipped["gredy"] += 1
    with pytest.raises(ValueError, match="hidden_stop"):
        Totals.from_dict({"hidden_stop": 1})


def test_sums_add_field_by_field_and_survive_json():
    def part(line):
        sums = CandidateTotals(
            bets=BetTotals(tokens=2, plain=np.array([1.0, -math.inf])),
            impossible=Occurrences(1, Example(line=line, index=0)),
        )
        sums.support.measured = math.inf
        return SampledTotals(lines=1, candidates={"vllm": sums})

    total, first = SampledTotals(), part(7)
    for each in (first, part(3), part(5)):
        total.add(each)
    saved = json.dumps(total.to_dict(), allow_nan=False)
    sums = SampledTotals.from_dict(json.loads(saved)).candidates["vllm"]
    assert (sums.bets.tokens, sums.bets.plain.tolist()) == (6, [3, -math.inf])
    assert (sums.impossible.count, sums.impossible.first.line) == (3, 3)
    assert sums.support.measured == math.inf
    assert first.candidates["vllm"].bets.tokens == 2


def test_a_shard_in_an_older_format_is_refused():
    with pytest.raises(UsageError, match="another version"):
        merge([judge(sampled(lines=1)).partial() | {"version": 1}])
