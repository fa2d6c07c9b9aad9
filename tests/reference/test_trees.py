import itertools
from collections import Counter

import pytest
import torch

from losscheck import reference
from losscheck.errors import UsageError
from losscheck.judges.options import FLOAT32_TOLERANCE
from tests.reference.distributions import V, distance_from_target, outcomes, row

TREES = [[-1, -1, -1], [-1, -1, 1], [-1, 0, 0]]


def paths(tokens, parents):
    found = {-1: ()}
    for node, parent in enumerate(parents):
        found[node] = (*found[parent], tokens[node])
    return found


def target_rows(tokens, parents):
    return torch.stack([row("target", path) for path in paths(tokens, parents).values()])[None]


def blocks_of(verifier, parents, *, replacement):
    """With replacement, each sibling comes from a draft model of its own."""
    distribution = Counter()
    for tokens in itertools.product(range(V), repeat=len(parents)):
        weight, q = 1.0, []
        for node, parent in enumerate(parents):
            q.append(row(f"draft {node * replacement}", paths(tokens, parents)[parent]))
            left = q[-1].clone()
            if not replacement:
                left[[tokens[i] for i in range(node) if parents[i] == parent]] = 0
            weight *= float(left[tokens[node]] / left.sum()) if left.any() else 1 / V
        if weight:
            x, p = torch.tensor([tokens]), target_rows(tokens, parents)
            blocks = outcomes(verifier, x, parents, torch.stack(q)[None], p)
            distribution.update({block: weight * mass for block, mass in blocks.items()})
    return distribution


@pytest.mark.parametrize("parents", TREES)
@pytest.mark.parametrize(
    ("verifier", "replacement"),
    [
        (reference.verify_tree_with_replacement, True),
        (reference.verify_tree_without_replacement, False),
    ],
)
def test_sampled_trees_give_the_target_distribution(verifier, replacement, parents):
    blocks = blocks_of(verifier, parents, replacement=replacement)
    assert distance_from_target(blocks, 3) < FLOAT32_TOLERANCE


def test_siblings_drawn_without_replacement_are_not_independent():
    blocks = blocks_of(reference.verify_tree_with_replacement, TREES[0], replacement=False)
    assert distance_from_target(blocks, 2) > 100 * FLOAT32_TOLERANCE


@pytest.mark.parametrize("tokens", [(0, 1, 2, 0, 1), (2, 2, 1, 1, 0), (1, 0, 0, 2, 2)])
def test_deterministic_trees_give_the_target_distribution(tokens):
    parents = [-1, -1, 0, 0, 3]
    x, p = torch.tensor([tokens]), target_rows(tokens, parents)
    blocks = outcomes(reference.verify_tree_deterministic, x, parents, p)
    assert distance_from_target(blocks, 4) < FLOAT32_TOLERANCE


def test_greedy_follows_the_best_token_of_each_row():
    x = torch.tensor([[0, 1, 2]]).expand(3, -1)
    best = torch.tensor([[1, 0, 2, 0], [0, 2, 0, 0], [2, 0, 0, 0]])
    p = (2.0 * torch.nn.functional.one_hot(best)).softmax(-1)
    blocks = reference.verify_tree_greedy(x, [-1, -1, 1], p)
    assert blocks.tolist() == [[1, 2, 0], [0, 2, -1], [2, -1, -1]]


def test_an_extreme_coin_never_gives_a_token_without_mass(extreme_coins):
    x, p = torch.tensor([[0, 3, 1]]), torch.tensor([0, 0.5, 0.5, 0]).expand(1, 4, 4)
    blocks = reference.verify_tree_without_replacement(x, [-1] * 3, torch.full((1, 3, 4), 0.25), p)
    assert blocks[0, 0] in (1, 2)


@pytest.mark.parametrize("parents", [[-1], [-1, 1], [-2, 0]])
def test_a_malformed_tree_is_refused(parents):
    with pytest.raises(UsageError, match="parent"):
        reference.verify_tree_greedy(torch.tensor([[0, 1]]), parents, torch.ones(1, 3, 2))
