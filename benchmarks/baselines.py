"""The tests that engines run on their own speculative decoding, rewritten for any subject.

Each test returns True if it fails the subject. Sizes and thresholds are the published ones, except
that every test with a significance level gets ALPHA. `scale` multiplies the number of samples.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from losscheck import reference
from losscheck.judges.options import Options
from losscheck.models.toy import toy_model
from losscheck.settings import Settings

ALPHA = Options().alpha

Verifier = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From drafts `[B,K]`, p `[B,K+1,V]` and q `[B,K,V]`, the blocks `[B,K+1]`."""

Decoder = Callable[[Any, Any, list[list[int]], int, float], list[list[int]]]
"""From a target, a draft, prompts, a budget and a temperature, the new tokens of each prompt."""


def vllm_positions(verify: Verifier, scale: float = 1.0, *, wide: bool = True) -> bool:
    """vLLM 0.35: one p for every position, and a chi-square on the tokens at each."""
    for vocabulary, trials in [(16, 200_000), *[(4_096, 40_960)] * wide]:
        p, q = _random_rows(2, vocabulary)
        counts = _position_counts(verify, p, q, 3, round(trials * scale))
        for statistic, df in (_pearson(row, p) for row in counts if row.sum()):
            if df and statistic > df + 10 * math.sqrt(2 * df):
                return True
    return False


def vllm_convergence(verify: Verifier) -> bool:
    """vLLM 2024: the distance to p must shrink 20 times more than that to random distributions.

    More samples would only make it pass more easily, so it has no `scale`.
    """
    p, q, *others = torch.rand(102, 10).softmax(-1)
    distances = []
    for samples in (10, 100_000):  # it runs the sizes between too, but judges only these two
        counts = _position_counts(verify, p, q, 2, samples)[:-1].sum(0)
        distribution = counts / counts.sum()
        distances.append(
            torch.stack([distribution.dist(p), distribution.dist(torch.stack(others))])
        )
    to_target, to_others = distances[0] / distances[1]
    return not to_target > 20 * to_others


def tensorrt_joint(verify: Verifier, scale: float = 1.0) -> bool:
    """TensorRT-LLM: a joint chi-square over the 81 sequences of a model that reads its prefix."""
    vocabulary, drafts = 3, 3
    # A prefix is a node: 0 is the empty one, and node n followed by token t is 3n + 1 + t.
    nodes = sum(vocabulary**depth for depth in range(drafts + 1))
    p, q = _random_rows(nodes, vocabulary), _random_rows(nodes, vocabulary)
    counts = torch.zeros(vocabulary ** (drafts + 1))
    for rows in _batches(round(200_000 * scale), vocabulary):
        path, x = [torch.zeros(rows, dtype=torch.long)], []
        for _ in range(drafts):
            x.append(reference.draw(q[path[-1]]))
            path.append(vocabulary * path[-1] + 1 + x[-1])
        prefixes = torch.stack(path, 1)
        node = path[0]
        for token in verify(torch.stack(x, 1), p[prefixes], q[prefixes[:, :-1]]).unbind(1):
            node = vocabulary * node + 1 + token.where(token >= 0, reference.draw(p[node]))
        counts += torch.bincount(node - nodes, minlength=len(counts))
    distribution, first = torch.ones(1), 0
    for _ in range(drafts + 1):
        distribution, first = (
            (distribution[:, None] * p[first : first + len(distribution)]).flatten(),
            first + len(distribution),
        )
    return bool(stats.chi2.sf(*_pearson(counts, distribution)) < ALPHA)


def transformers_order(verify: Verifier, scale: float = 1.0) -> bool:
    """transformers, late 2024: the support and the order of the counts after a sure rejection."""
    x = torch.tensor([1, 4, 5])
    q = torch.nn.functional.one_hot(x, 10).float()
    last = torch.zeros(10).index_put_(
        (torch.tensor([1, 8, 3, 7]),), torch.tensor([2.0, 2, 1, 0]).softmax(0)
    )
    p = torch.stack([q[0], q[1], last, q[2]])
    counts: Counter[int] = Counter()
    for rows in _batches(round(10_000 * scale), 10):
        blocks = verify(x.expand(rows, -1), p.expand(rows, -1, -1), q.expand(rows, -1, -1))
        if (blocks[:, :2] != x[:2]).any() or (blocks[:, 3] != -1).any():
            return True
        counts.update(blocks[:, 2].tolist())
    ordered = min(counts[1], counts[8]) > counts[3] > counts[7] > 0
    return not (ordered and counts.keys() == {1, 8, 3, 7})


def vllm_end_to_end(decode: Decoder) -> bool:
    """vLLM 0.35: 80% of 100 greedy outputs must match, and 4,000 samples a side must agree.

    It compares samples over 3 strings. Here it gets all 27 outputs of 3 tokens, which helps it.
    """
    target, draft = toy_model(16), toy_model(16, noise=0.5)
    prompts = torch.randint(16, (100, 4)).tolist()
    pairs = zip(decode(target, draft, prompts, 10, 0), _plain(target, prompts, 10, 0), strict=True)
    if sum(first == second for first, second in pairs) <= 80:
        return True
    target, draft, prompts = toy_model(3), toy_model(3, noise=0.5), [[0, 1]] * 4_000
    sides = decode(target, draft, prompts, 3, 0.8), _plain(target, prompts, 3, 0.8)
    first, second = (Counter(map(tuple, side)) for side in sides)
    cells = [[first[output], second[output]] for output in first | second]
    return bool(stats.chi2_contingency(cells).pvalue < ALPHA)


def sglang_logprob_gap(decode: Decoder) -> bool:
    """SGLang 1.0: over 4 greedy outputs of 48 tokens, decode and prefill agree within 0.5 nats.

    These subjects report no logprobs, so each token is held against the best token of a prefill.
    """
    target, draft = toy_model(16), toy_model(16, noise=0.5)
    prompts = [torch.randint(16, (length,)).tolist() for length in (3, 5, 8, 13)]
    for prompt, tokens in zip(prompts, decode(target, draft, prompts, 48, 0), strict=True):
        logits = target(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        if (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() >= 0.5:
            return True
    return False


def _plain(target: Any, prompts: Sequence[list[int]], budget: int, temperature: float) -> Any:
    return reference.generate(target, prompts, Settings(temperature=temperature), budget).tokens


def _random_rows(count: int, vocabulary: int) -> Tensor:
    return torch.randn(count, vocabulary).softmax(-1)


def _batches(samples: int, vocabulary: int) -> Iterator[int]:
    """Sizes that add up to `samples`, each small enough to stay in the processor's cache."""
    size = min(2**17 // vocabulary, 2**14)
    return (min(size, samples - start) for start in range(0, samples, size))


def _position_counts(verify: Verifier, p: Tensor, q: Tensor, drafts: int, samples: int) -> Tensor:
    """How often each token came out at each position `[K+1,V]`, with one p and q throughout."""
    counts = torch.zeros(drafts + 1, len(p), dtype=torch.float64)
    for rows in _batches(samples, len(p)):
        x = reference.draw_many(q, rows * drafts).view(rows, drafts)
        blocks = verify(x, p.expand(rows, drafts + 1, -1), q.expand(rows, drafts, -1))
        for row, tokens in zip(counts, blocks.unbind(1), strict=True):
            row += torch.bincount(tokens + 1, minlength=len(p) + 1)[1:]
    return counts


def _pearson(counts: Tensor, distribution: Tensor) -> tuple[float, int]:
    """The statistic and its degrees of freedom, with the cells expected under 5 times pooled."""
    observed = counts.double().numpy()
    expected = (distribution.double() / distribution.double().sum()).numpy() * observed.sum()
    if (rare := expected < 5).any():
        observed, expected = (np.append(a[~rare], a[rare].sum()) for a in (observed, expected))
    return float(((observed - expected) ** 2 / expected).sum()), len(expected) - 1
