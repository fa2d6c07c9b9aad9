import itertools
import math
from collections import Counter

import pytest
import torch

from losscheck import reference
from losscheck.errors import UsageError
from losscheck.judges.options import FLOAT32_TOLERANCE
from tests.reference.distributions import V, distance, distance_from_target, outcomes, row

VERIFIERS = [reference.verify, reference.verify_block, reference.verify_sample_and_match]
every_verifier = pytest.mark.parametrize("verifier", VERIFIERS)


def inputs(drafts):
    prefixes = [drafts[:i] for i in range(len(drafts) + 1)]
    p, q = (torch.stack([row(model, s) for s in prefixes])[None] for model in ("target", "draft"))
    return torch.tensor([drafts], dtype=torch.long), p, q[:, :-1]


def blocks_of(verifier, length, *, padding=0):
    """The distribution of the verifier's output, over drafts drawn from q."""
    distribution = Counter()
    for drafts in itertools.product(range(V), repeat=length):
        x, p, q = inputs(drafts)
        weight = math.prod(float(q[0, i, token]) for i, token in enumerate(drafts))
        lengths = torch.tensor([length]) if padding else None
        x = torch.nn.functional.pad(x, (0, padding), value=-1)
        p, q = (torch.nn.functional.pad(t, (0, 0, 0, padding), value=math.nan) for t in (p, q))
        if weight:
            distribution.update(
                {b: weight * m for b, m in outcomes(verifier, x, p, q, lengths).items()}
            )
    return distribution


@every_verifier
@pytest.mark.parametrize("length", [0, 1, 2])
def test_sampled_drafts_give_the_target_distribution(verifier, length):
    assert distance_from_target(blocks_of(verifier, length), length + 1) < FLOAT32_TOLERANCE


def test_this_measure_sees_a_lossy_verifier():
    def forgets_q(x, p, q, lengths):
        return reference.verify(x, p, q / 2, lengths)

    assert distance_from_target(blocks_of(forgets_q, 2), 3) > 0.05


@every_verifier
@pytest.mark.parametrize("drafts", [(0, 0), (1, 2), (2, 1, 0)])
def test_deterministic_drafts_give_the_target_distribution(verifier, drafts):
    x, p, _ = inputs(drafts)
    assert distance_from_target(outcomes(verifier, x, p), len(drafts) + 1) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("verifier", [reference.verify, reference.verify_block])
@pytest.mark.parametrize("length", [0, 1])
def test_padding_changes_nothing(verifier, length):
    padded = blocks_of(verifier, length, padding=2)
    assert distance(padded, blocks_of(verifier, length)) < FLOAT32_TOLERANCE


@every_verifier
@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("vocabulary", [4, 5_000])
def test_each_row_ends_at_its_own_rejection_or_length(verifier, greedy, vocabulary):
    wanted = torch.tensor([1, 2, 3, 0]).expand(5, -1)
    x = torch.tensor([[1, 2, 3], [1, 0, 3], [2, 2, 3], [1, 2, 3], [-1, 99_999, 3]])
    p = torch.nn.functional.one_hot(wanted, vocabulary).float()
    lengths = torch.tensor([3, 3, 3, 2, 0])
    for q in (None, torch.full((5, 3, vocabulary), 1 / vocabulary)):
        before = p.clone()
        assert verifier(x, p, q, lengths, greedy=greedy).tolist() == [
            [1, 2, 3, 0],
            [1, 2, -1, -1],
            [1, -1, -1, -1],
            [1, 2, 3, -1],
            [1, -1, -1, -1],
        ]
        assert torch.equal(p, before)


@every_verifier
def test_an_extreme_coin_never_gives_a_token_without_mass(verifier, extreme_coins):
    p = torch.tensor([0, 0.5, 0.5, 0]).expand(4, 3, 4)
    x = torch.tensor([[0, 1], [1, 3], [3, 3], [2, 1]])
    for q in (None, torch.full((4, 2, 4), 0.25)):
        blocks = verifier(x, p, q)
        assert set(blocks.flatten().tolist()) <= {1, 2, -1}
        assert (blocks[:, 0] != -1).all()


@pytest.mark.parametrize("verifier", [reference.verify, reference.verify_block])
def test_an_empty_residual_falls_back_to_p(verifier, extreme_coins):
    p = torch.tensor([0, 0.25, 0.75 - 1e-6]).expand(1, 2, 3)
    q = torch.tensor([[[0, 0.25, 0.75]]])
    assert verifier(torch.tensor([[2]]), p, q)[0, 0] in (1, 2)


@every_verifier
@pytest.mark.parametrize("greedy", [False, True])
def test_a_nan_row_gives_no_token_and_spares_the_others(verifier, greedy):
    p = torch.tensor([0.0, 1, 0]).repeat(2, 2, 1)
    p[0, 0] = math.nan
    x, q = torch.tensor([[0], [1]]), torch.full((2, 1, 3), 1 / 3)
    assert verifier(x, p, q, greedy=greedy).tolist() == [[-1, -1], [1, 1]]


@every_verifier
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_rows_in_another_precision_are_taken_as_they_are(verifier, dtype):
    p, q = torch.tensor([0.1, 0.7, 0.2], dtype=dtype), torch.tensor([0.6, 0.1, 0.3], dtype=dtype)
    first = Counter()
    for token, weight in enumerate((q.double() / q.double().sum()).tolist()):
        distribution = outcomes(
            verifier, torch.tensor([[token]]), p.expand(1, 2, 3), q.expand(1, 1, 3)
        )
        for block, mass in distribution.items():
            first[block[0]] += weight * mass
    expected = dict(enumerate((p.double() / p.double().sum()).tolist()))
    assert distance(first, expected) < FLOAT32_TOLERANCE


@every_verifier
def test_wrong_shapes_are_named(verifier):
    x, p, q = inputs((0, 1))
    with pytest.raises(UsageError, match=r"target_probs must have the shape \[1, 3, 3\]"):
        verifier(x, q, q)
    with pytest.raises(UsageError, match=r"draft_tokens \[B,K\]"):
        verifier(x[0], p[0])
