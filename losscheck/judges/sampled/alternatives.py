"""The alternatives to the target: known faults by name, and general shapes for the rest.

Each is a weight for every cell. A bet is on a mixture of that distribution and p, so it also fits a
fault that strikes only a fraction of the tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.judges import mechanisms
from losscheck.judges.sampled import repeats as history
from losscheck.judges.sampled.cells import Cells

Weights = Callable[[Cells], NDArray[np.floating]]


@dataclass(frozen=True)
class Alternative:
    family: str
    name: str
    cause: str
    weights: Weights
    view: str = "rank"
    required: bool = False  # whether a pass must rule it out
    common: bool = False  # whether it is among the likeliest of its family


def _tempered(factor: Callable[[float], float]) -> Weights:
    """The distribution at `factor(stated)` times the stated temperature."""
    return lambda c: c.p * np.exp(np.clip((1 / factor(c.temperature) - 1) * _level(c), -200, 200))


def _temperatures() -> Iterator[Alternative]:
    for factor in (1.05, 1.1, 1.3, 2.0, 0.95, 0.9, 0.75, 0.5):
        cause = f"the temperature is {'higher' if factor > 1 else 'lower'} than stated"
        weights = _tempered(lambda _, factor=factor: factor)  # type: ignore[misc]
        # A gross change is proved in few tokens whatever its share, so slight ones get more.
        # The slightest need not be required: a smaller fraction of the next rules them out.
        slight, required = 0.9 <= factor <= 1.1, not 0.95 <= factor <= 1.05
        name = f"temperature x{factor}"
        yield Alternative("temperature", name, cause, weights, required=required, common=slight)
    for name, change in (("ignored", lambda t: 1 / t), ("applied twice", lambda t: t)):
        cause = f"the temperature is {name}"
        yield Alternative("temperature", f"temperature {name}", cause, _tempered(change))


def _truncations() -> Iterator[Alternative]:
    def cut(
        name: str, value: float, keeps: Callable[[Cells, float], NDArray[np.bool_]]
    ) -> Alternative:
        cause = f"the tail is cut off, as by an unstated {name} near {value}"
        return Alternative(
            "truncation",
            f"{name}={value}",
            cause,
            lambda c: c.p * keeps(c, value),
            required=value in (40, 0.9, 0.05),
            common=value in (40, 50, 0.9, 0.95, 0.05),  # defaults that engines apply unasked
        )

    for k in (2, 3, 5, 10, 20, 40, 50, 64, 100):
        yield cut("top_k", k, lambda c, k: _rank(c) < k)
    for mass in (0.5, 0.8, 0.9, 0.95, 0.98, 0.995):
        yield cut("top_p", mass, lambda c, mass: c.beyond > 1 - mass)
    for share in (0.01, 0.05, 0.1):
        yield cut("min_p", share, lambda c, share: _level(c) >= np.log(share))
    yield Alternative(
        "truncation",
        "last kept token dropped",
        "the filter keeps one token too few",
        lambda c: c.p * (c.beyond > c.p),
    )


def _from_draft(distribution: Callable[[Tensor, Tensor], Tensor]) -> Weights:
    def weights(c: Cells) -> NDArray[np.floating]:
        return (
            c.p
            if c.q is None
            else distribution(torch.from_numpy(c.p), torch.from_numpy(c.q)).numpy()
        )

    return weights


def _lenient(p: Tensor, q: Tensor) -> Tensor:
    return mechanisms.after_verifying(2 * p, q, q, mechanisms.residual(p, q))


def _drafts() -> Iterator[Alternative]:
    cause = "after a rejection the token is drawn from p, not from max(p - q, 0)"
    weights = _from_draft(mechanisms.resample_from_p)
    yield Alternative("residual", "resampling from p", cause, weights, required=True)
    cause = "some draft tokens are accepted without being verified"
    yield Alternative(
        "leak", "unverified drafts", cause, _from_draft(lambda p, q: q), required=True
    )
    others: list[tuple[str, str, Callable[[Tensor, Tensor], Tensor]]] = [
        (
            "argmax drafts",
            "drafts are chosen by argmax but verified against the soft q",
            mechanisms.argmax_drafts,
        ),
        (
            "unverified argmax drafts",
            "the draft's best token is accepted too often",
            lambda p, q: mechanisms.point_mass(q),
        ),
        ("lenient acceptance", "drafts are accepted more often than min(1, p/q)", _lenient),
        ("needless rejection", "drafts are rejected too often", mechanisms.residual),
    ]
    for name, cause, distribution in others:
        yield Alternative("draft", name, cause, _from_draft(distribution))


def _ranks() -> Iterator[Alternative]:
    cause = "some tokens are chosen greedily, as when drafts are verified by argmax"
    yield Alternative(
        "greedy", "greedy tokens", cause, lambda c: c.p * (_rank(c) == 0), required=True
    )
    shapes: dict[str, Weights] = {
        "the best token comes too seldom": lambda c: c.p * (_rank(c) != 0),
        "the second-best token comes too often": lambda c: c.p * (_rank(c) == 1),
        "the second-best token comes too seldom": lambda c: c.p * (_rank(c) != 1),
        "improbable tokens come too often, as if some were picked blindly": lambda c: (
            (c.p > 0) * 1.0
        ),
    }
    for cause, weights in shapes.items():
        yield Alternative("shape", cause, cause, weights)
    for mass in (0.1, 1e-2, 1e-3, 1e-4, 1e-6):
        yield Alternative(
            "surprise",
            f"tokens from the last {mass:g} of the mass",
            "improbable tokens come too often, as from a wrong context, row or model",
            lambda c, mass=mass: _last(c, mass),  # type: ignore[misc]
            required=mass == 1e-3,
        )


def _uniformity(view: str, first: str, last: str) -> Iterator[Alternative]:
    """Departures from a uniform quantile, with the cells in the order of `view`."""
    shapes: dict[str, Weights] = {
        f"{first} come too often": lambda c: c.p * (1 - c.quantile),
        f"{last} come too often": lambda c: c.p * c.quantile,
        f"both {first} and {last} come too often": lambda c: c.p * (c.quantile - 0.5) ** 2,
        f"both {first} and {last} come too seldom": lambda c: c.p * c.quantile * (1 - c.quantile),
        f"the very {first} come too seldom": lambda c: _last(c, 0.9),
        f"the very {last} come too seldom": lambda c: c.p - _last(c, 0.05),
    }
    for cause, weights in shapes.items():
        yield Alternative("shape", cause, cause, weights, view)
    cause = "each draw depends on the one before, as when a random number is reused"
    yield Alternative("serial", f"draws linked by {view}", cause, _linked, view)


def _parities() -> Iterator[Alternative]:
    for parity, name in enumerate(("even", "odd")):
        cause = f"{name} ids come too often"
        yield Alternative("shape", cause, cause, _scaled(np.eye(2)[parity]), "parity")


def _repetitions() -> Iterator[Alternative]:
    penalised = "repeats come too seldom, as under an unstated penalty"
    favoured = "repeats come too often, as when a stated penalty is ignored or noise is reused"
    copied = "the context is copied too often, as when n-gram drafts go unverified"
    # The weight of a new token, and of one that is at least this much of a repeat.
    for name, cause, kind, new, old in (
        ("penalty on the context", penalised, history.IN_PROMPT, 1, 0.2),
        ("ban on the context", penalised, history.IN_PROMPT, 1, 0),
        ("penalty on the output", penalised, history.IN_OUTPUT, 1, 0.2),
        ("ban on repeated pairs", penalised, history.REPEATS_PAIR, 1, 0),
        ("ban on repeated triples", penalised, history.REPEATS_TRIPLE, 1, 0),
        ("bonus on the context", favoured, history.IN_PROMPT, 0.2, 1),
        ("bonus on the output", favoured, history.IN_OUTPUT, 0.2, 1),
        ("copied pairs", copied, history.REPEATS_PAIR, 0, 1),
        ("copied triples", copied, history.REPEATS_TRIPLE, 0, 1),
    ):
        factors = np.where(np.arange(history.REPEATS_LAST + 1) >= kind, old, new)
        if cause == copied:
            factors[history.REPEATS_LAST] = 0
        yield Alternative("repetition", name, cause, _scaled(factors), "history")
    cause = "a token comes twice running too often, as when the previous position's row is used"
    factors = np.arange(history.REPEATS_LAST + 1) == history.REPEATS_LAST
    yield Alternative("repetition", "doubled tokens", cause, _scaled(factors), "history")


def _scaled(factors: NDArray[np.floating]) -> Weights:
    return lambda c: c.p * factors


def _rank(c: Cells) -> NDArray[np.floating]:
    assert c.rank is not None
    return c.rank


def _level(c: Cells) -> NDArray[np.floating]:
    assert c.level is not None
    return c.level


def _last(c: Cells, mass: float) -> NDArray[np.floating]:
    """The part of each cell that lies within the last `mass` of p."""
    return np.clip(mass - (c.beyond - c.p), 0, c.p)


def _linked(c: Cells) -> NDArray[np.floating]:
    assert c.previous is not None
    return c.p * (1 + 4 * (c.previous - 0.5) * (c.quantile - 0.5))


ALTERNATIVES = (
    *_temperatures(),
    *_truncations(),
    *_drafts(),
    *_ranks(),
    *_uniformity("rank", "likely tokens", "unlikely tokens"),
    *_uniformity("id", "low ids", "high ids"),
    *_parities(),
    *_repetitions(),
)
