"""Exact expectations, over every token that could come, of the bets on one row."""

import numpy as np
import pytest
import torch

from losscheck.judges.sampled.bets import Trail, score_block
from losscheck.judges.sampled.blocks import ScoredBlock
from losscheck.judges.sampled.distributions import Allowance, TargetDistributions
from losscheck.judges.sampled.lines import Line
from losscheck.settings import Settings, probabilities
from losscheck.transcript import Generation

CONTEXT = [3, 7, 1, 3, 7, 2, 3]
MARGIN = 0.3
SETTINGS = [
    Settings(),
    Settings(temperature=0.7, top_k=6),
    Settings(top_p=0.8, repetition_penalty=1.2),
    Settings(temperature=1.4, min_p=0.1, top_p=0.9, order="llama.cpp"),
]


def totals_by_token(settings, logits):
    draft = logits + torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    for token in range(logits.shape[-1]):
        line = Line(0, Generation(), settings, CONTEXT, [token], [True])
        distributions = TargetDistributions(
            ScoredBlock([(line, 0)], logits, draft=draft), settings.order, Allowance(MARGIN)
        )
        yield score_block(distributions, Trail({("rank", 0): 0.9, ("id", 0): 0.1}))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: str(settings.active()))
def test_bets_are_fair_under_p_and_cannot_win_within_the_margin(settings):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 110, generator=generator) * 2.5
    outcomes = list(totals_by_token(settings, logits))
    plain = np.exp([x.bets.plain for x in outcomes])
    bounded = np.exp([x.bets.bounded for x in outcomes])
    beyond = np.array([x.impossible.count for x in outcomes])

    p = probabilities(logits, settings, [(CONTEXT, [])])[0].double().numpy()
    assert np.tensordot(p, plain, 1) == pytest.approx(1, abs=1e-4)

    errors = MARGIN * torch.randint(2, (300, 110), generator=generator)
    rounded = probabilities(logits + errors, settings, [(CONTEXT, [])] * 300).double().numpy()
    assert np.tensordot(rounded, plain, 1).max() > 1.01
    assert np.tensordot(rounded, bounded, 1).max() <= 1 + 1e-4
    assert not (rounded @ beyond).any()
