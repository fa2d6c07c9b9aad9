"""How many GPT-2 tokens the judge needs to prove a fault, beside the limit and published tests."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, stats

from benchmarks.common import table, write_report
from benchmarks.real_samples import CACHE, DRAFTS, GPT2, RUNS, transcript
from losscheck.faults import transcripts as faults
from losscheck.judges.sampled.bets import Trail, score_block
from losscheck.judges.sampled.blocks import ScoredBlock
from losscheck.judges.sampled.config import DISTRIBUTION_SHARE
from losscheck.judges.sampled.distributions import FLOAT32_MARGIN, Allowance, TargetDistributions
from losscheck.judges.sampled.evidence import Evidence
from losscheck.judges.sampled.lines import Line
from losscheck.judges.totals import CandidateTotals
from losscheck.models.devices import keep_freed_memory
from losscheck.models.loading import load_model
from losscheck.models.scoring import score
from losscheck.settings import Settings
from losscheck.transcript import Generation

ALPHA, CONTEXTS, MOST_TOKENS = 1e-6, 1024, 30_000
TRIALS, FEW_TRIALS = 101, 15  # for the faults that have a target, and for the others
BINS = 1024  # of the quantile, for the rank tests

Fault = Callable[[faults.Step], torch.Tensor]


def typical(step: faults.Step) -> torch.Tensor:
    """Typical sampling at 0.95: keeps the tokens whose surprise is nearest to the entropy."""
    p = step.p()
    surprise = -p.clamp(min=1e-30).log()
    order = (surprise - (p * surprise).sum(-1, keepdim=True)).abs().argsort()
    ranked = p.gather(-1, order)
    return p.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < 0.95))


def noisy_logits(step: faults.Step) -> torch.Tensor:
    """Each id's logit is off by a fixed amount, as after a bad conversion of the output layer."""
    errors = torch.randn(step.target.shape[-1], generator=torch.Generator().manual_seed(0))
    return step.of(step.target + 0.5 * errors)


NAMED = {
    "resamples from p": faults.resamples_from_p,
    "5% of tokens come from q": faults.sometimes(0.05, faults.draft),
    "temperature 1.05": faults.changed(temperature=1.05),
    "hidden top_k=50": faults.changed(top_k=50),
}
BETWEEN = {
    "temperature 0.93": faults.changed(temperature=0.93),
    "hidden top_k=30": faults.changed(top_k=30),
    "30% of tokens come from q": faults.sometimes(0.3, faults.draft),
}
UNNAMED = {
    "2% of tokens are the next id": faults.sometimes(0.02, faults.next_id),
    "typical sampling at 0.95": typical,
    "fixed noise of 0.5 on each logit": noisy_logits,
}


@dataclass(frozen=True)
class Rows:
    contexts: list[list[int]]
    target: torch.Tensor
    draft: torch.Tensor

    @functools.cached_property
    def p(self) -> np.ndarray:
        return self.target.softmax(-1).numpy()

    @functools.cached_property
    def order(self) -> np.ndarray:
        return np.argsort(-self.p)


def real_rows() -> Rows:
    """The logits at every third token of GPT-2's own samples."""
    path = CACHE / "detection-rows.pt"
    lines = transcript(RUNS[0])[: math.ceil(3 * CONTEXTS / 100)]
    sequences = [(line.prompt_token_ids, line.token_ids) for line in lines]
    if not path.exists():
        scored = (score(load_model(name), sequences) for name in (GPT2, DRAFTS[GPT2]))
        rows = [
            torch.cat([each.logits for each in chunks])[::3][:CONTEXTS].clone() for chunks in scored
        ]
        torch.save(rows, path)
    contexts = [[*prompt, *tokens[:i]] for prompt, tokens in sequences for i in range(len(tokens))]
    return Rows(contexts[::3][:CONTEXTS], *torch.load(path, weights_only=True))


def draws(cumulative: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    rows, coins = rng.integers(CONTEXTS, size=MOST_TOKENS), rng.random(MOST_TOKENS)
    pairs = zip(rows, coins, strict=True)
    return rows, np.array([cumulative[row].searchsorted(coin, "right") for row, coin in pairs])


def by_judge(real: Rows, rows: np.ndarray, tokens: np.ndarray) -> float:
    """The judge's own code, in float32 and with the draft, read every 3% more tokens."""
    totals, trail, allowance = CandidateTotals(), Trail(), Allowance(FLOAT32_MARGIN, exact=True)
    done, next_look = 0, 0.0
    while done < MOST_TOKENS:
        part = slice(done, done + min(40, max(2, done // 33)))
        places = [
            (Line(done + i, Generation(), Settings(), real.contexts[row], [int(token)], [True]), 0)
            for i, (row, token) in enumerate(zip(rows[part], tokens[part], strict=True))
        ]
        block = ScoredBlock(places, real.target[rows[part]], draft=real.draft[rows[part]])
        totals.add(score_block(TargetDistributions(block, "transformers", allowance), trail))
        done += len(places)
        if done >= next_look:
            next_look = 1.03 * done
            evidence = Evidence(
                totals,
                low_precision=False,
                copies=False,
                router=False,
                exact=True,
                stops_hidden=False,
            )
            if evidence.log_e_value >= -math.log(ALPHA * DISTRIBUTION_SHARE):
                return done
    return math.inf


def by_likelihood_ratio(
    real: Rows, distribution: np.ndarray, rows: np.ndarray, tokens: np.ndarray
) -> float:
    reached = np.log(distribution[rows, tokens] / real.p[rows, tokens]).cumsum() >= -math.log(ALPHA)
    return reached.argmax() + 1 if reached.any() else math.inf


def by_rank_uniformity(real: Rows, distribution: np.ndarray) -> float:
    """The sample size at which the better of two tests of the quantiles has a power of a half."""
    edges, masses = np.linspace(0, 1, BINS + 1), np.zeros(BINS)
    for p, r, order in zip(real.p, distribution, real.order, strict=True):
        knots, values = (np.append(0, each[order].cumsum(dtype=float)) for each in (p, r))
        masses += np.diff(np.interp(edges, knots / knots[-1], values / values[-1]))
    masses, rng = masses / masses.sum(), np.random.default_rng(0)

    def tail(x: float) -> float:  # of the Cramér-von Mises statistic's limit distribution
        return 2 * math.exp(-(math.pi**2) * x / 2) / (math.pi**1.5 * math.sqrt(x)) - ALPHA

    critical = optimize.brentq(tail, 1, 10)

    def detects(size: int) -> bool:
        counts = rng.multinomial(size, masses, 201)
        cramer = size * np.square(counts.cumsum(-1) / size - edges[1:]).mean(-1)
        pearson = stats.chisquare(counts.reshape(201, 16, -1).sum(-1), axis=-1).pvalue
        return max(np.mean(cramer > critical), np.mean(pearson < ALPHA)) >= 0.5

    return next(size for step in itertools.count() if detects(size := round(80 * 1.03**step)))


def by_hamming_mmd(real: Rows, distribution: np.ndarray) -> float:
    """The size at which the statistic's mean reaches the normal quantile under the null."""
    square, cube = (np.power(real.p, power).sum(-1, dtype=float) for power in (2, 3))
    deviation = math.sqrt((square - 2 * cube + square**2).mean())
    pairs = (
        stats.norm.isf(ALPHA) * deviation / np.square(distribution - real.p).sum(-1).mean()
    ) ** 2
    # That is for a known p. A second sample doubles the deviation, which falls as 1 / size.
    return 2 * math.sqrt(2 * CONTEXTS * pairs)


def measure(real: Rows, trials: int, name: str, fault: Fault) -> list[str]:
    weights = fault(faults.Step(real.target, Settings(), draft=real.draft)).numpy()
    distribution = weights / weights.sum(-1, keepdims=True)
    cumulative = distribution.cumsum(-1, dtype=float)
    cumulative /= cumulative[:, -1:]
    samples = [draws(cumulative, seed) for seed in range(trials)]
    runs = np.array(
        [[by_judge(real, *s), by_likelihood_ratio(real, distribution, *s)] for s in samples]
    )
    ours, limit = np.median(runs, 0)
    again = np.median(np.random.default_rng(0).choice(runs, (2000, trials)), 1)
    low, high = np.quantile(again[:, 0] / again[:, 1], [0.05, 0.95])
    others = by_rank_uniformity(real, distribution), by_hamming_mmd(real, distribution)
    row = [
        name,
        f"{np.abs(distribution - real.p).sum(-1).mean() / 2:.3f}",
        f"{ours:,.0f}",
        f"{limit:,.0f}",
        f"{ours / limit:.2f} ({low:.2f} to {high:.2f})",
        *(f"{float(f'{other:.2g}'):,.0f} ({other / ours:.1f})" for other in others),
    ]
    print(row, flush=True)
    return row


METHOD = f"""\
Tokens are drawn from each fault's distribution at {CONTEXTS:,} contexts of GPT-2's own text,
picked at random, with DistilGPT-2 as the draft. Every test has alpha {ALPHA:g}.

- **losscheck** is the judge's code for a float32 subject, with all of its bets and its share of
  alpha: the median stopping time of {TRIALS} runs in the first table, and of {FEW_TRIALS} after it.
- **The limit** is the likelihood ratio of the true fault, on the same draws. No test can do better.
  The ratio to it comes with a 90% bootstrap interval.
- **Rank uniformity** gets exact randomised quantiles, and the better of the Cramér-von Mises test
  and chi-square on 16 bins. The figure is the fixed sample size with a power of a half.
- **Hamming MMD** compares two samples of equal size, of which only the subject's is counted. It
  gets single tokens at repeated contexts in place of whole completions, and a normal null;
  both favour it. Given the exact p in place of its second sample, it would need half as many
  tokens. The figure is computed, not simulated."""

CAUSES = """\
A mixture of bets pays for not knowing the fault: the right bet starts with a small share of the \
mixture, and must make that up first. On resampling from p, 50 times fewer tokens than Hamming \
MMD is within about a fifth of the limit itself, and no test could do it against the exact p."""

COLUMNS = [
    "Fault",
    "TV a token",
    "losscheck",
    "The limit",
    "losscheck over the limit",
    "Rank uniformity (over losscheck)",
    "Hamming MMD (over losscheck)",
]


def main() -> None:
    keep_freed_memory()
    real = real_rows()
    named, between, unnamed = (
        table(COLUMNS, [measure(real, trials, *each) for each in group.items()])
        for group, trials in ((NAMED, TRIALS), (BETWEEN, FEW_TRIALS), (UNNAMED, FEW_TRIALS))
    )
    write_report(
        "tokens-to-detection",
        "Tokens to detection on a real model",
        METHOD,
        "## Faults that a bet names",
        "This is the best case, and no estimate of power: each fault is drawn from the very "
        "distribution that one of the bets stakes on. [Mutants](mutation.md) measure power. "
        "Targets: within 1.5 times the limit; on the first two, 50 times fewer than either test.",
        named,
        CAUSES,
        "## The same kinds, at other strengths",
        "The bets' shares were chosen with the four faults above in view. No bet has the "
        "temperature or the top_k of these.",
        between,
        "## Faults that no bet names",
        unnamed,
    )


if __name__ == "__main__":
    main()
