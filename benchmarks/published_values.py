"""The references against the acceptance figures that the papers derive."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import table, write_report
from losscheck import reference
from losscheck.exact import enumerate_distribution
from losscheck.models.toy import toy_model
from losscheck.settings import Settings

Verifier = Callable[..., Tensor]
Distribution = Sequence[float]

SUN_P, SUN_Q = (1 / 3, 2 / 3), (2 / 3, 1 / 3)


def distributions_with_acceptance(a: float) -> tuple[Distribution, Distribution]:
    """p and q over two tokens, with sum min(p, q) = a."""
    return (a / 2, 1 - a / 2), (1 - a / 2, a / 2)


def tokens_per_pass(a: float, drafts: int) -> float:
    return (1 - a ** (drafts + 1)) / (1 - a)


def exact_accepted(verifier: Verifier, p: Distribution, q: Distribution, drafts: int) -> float:
    """The mean number of drafts accepted, over every random choice of drafting and verifying."""
    ps, qs = torch.tensor(p).repeat(1, drafts + 1, 1), torch.tensor(q).repeat(1, drafts, 1)

    def accepted() -> int:
        block = verifier(reference.draw(qs), ps, qs)[0].tolist()
        return len(block) - block.count(-1) - 1

    return sum(
        count * mass for count, mass in enumerate_distribution(accepted).distribution.items()
    )


def accepted_in_the_loop(
    verifier: Verifier, p: Distribution, q: Distribution, drafts: int, rows: int = 200
) -> tuple[float, float]:
    """The same mean in the whole loop, and its standard error. Rounds cut short are left out."""
    result = reference.generate(
        _constant_model(p),
        [[0]] * rows,
        Settings(),
        40,
        drafter=reference.ModelDrafter(_constant_model(q)),
        num_draft_tokens=drafts,
        generator=torch.Generator().manual_seed(0),
        steps=reference.Steps(verify=verifier),
    )
    counts = [one.accepted for one in result.rounds if one.drafted == drafts]
    return statistics.fmean(counts), statistics.stdev(counts) / math.sqrt(len(counts))


def _constant_model(distribution: Distribution) -> Any:
    """A toy that gives `distribution` in every context. Its feature 0 is the constant 1."""
    model = toy_model(len(distribution))
    model.lm_head.weight.zero_()[:, 0] = torch.tensor(distribution).log()
    return model


def _figures(
    verifier: Verifier, p: Distribution, q: Distribution, drafts: int, extra: int = 0
) -> list[str]:
    mean, error = accepted_in_the_loop(verifier, p, q, drafts)
    exact = exact_accepted(verifier, p, q, drafts)
    return [f"{exact + extra:.6f}", f"{mean + extra:.3f} ± {error:.3f}"]


def main() -> None:
    columns = ["Published", "Verifier, enumerated", "Whole loop, sampled"]
    passes = [
        [
            a,
            k,
            f"{tokens_per_pass(a, k):.6f}",
            *_figures(reference.verify, *distributions_with_acceptance(a), k, extra=1),
        ]
        for a in (0.3, 0.6, 0.9)
        for k in (1, 3, 6)
    ]
    blocks = [
        [
            f"`{verifier.__name__}`",
            f"{ninths}/9 = {ninths / 9:.6f}",
            *_figures(verifier, SUN_P, SUN_Q, 2),
        ]
        for verifier, ninths in ((reference.verify, 10), (reference.verify_block, 11))
    ]
    write_report(
        "published-values",
        "Published values",
        "The target and the draft give the same two-token distribution in every context. The "
        "enumerated figure weighs every random choice of one round. The sampled figure is the "
        "mean and standard error over the full-length rounds of `reference.generate`, on 200 "
        "outputs of 40 tokens.",
        "## Tokens per pass",
        "With acceptance a and K drafts, a pass of the target gives (1 - a^(K+1)) / (1 - a) tokens "
        "(Leviathan et al., arXiv 2211.17192).",
        table(["a", "K", *columns], passes),
        "## Block verification",
        "The drafts accepted on average with p = (1/3, 2/3), q = (2/3, 1/3) and K = 2 "
        "(Sun et al., arXiv 2403.10444).",
        table(["Verifier", *columns], blocks),
    )


if __name__ == "__main__":
    main()
