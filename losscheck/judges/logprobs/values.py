"""Reported logprobs against the model's, under each convention that an engine may follow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from losscheck.judges.logprobs.structure import entry_at, logprob_at
from losscheck.judges.rounding import LOWEST
from losscheck.judges.sampled.blocks import ScoredBlock, to_numpy
from losscheck.judges.sampled.distributions import FLOAT32_MARGIN, TargetDistributions
from losscheck.judges.sampled.lines import NO_TEMPERATURE, PROMPT, Line, Listing
from losscheck.judges.sums import Occurrences
from losscheck.judges.totals import (
    DisplacementTotals,
    ReadingTotals,
    Totals,
    ValueKind,
    ValueTotals,
)
from losscheck.stats.betting import Floats

CONVENTIONS = {
    "raw": "raw: taken before every setting",
    "tempered": "taken after the penalties and the temperature, before the filters",
    "processed": "taken after every setting",
}
# At temperature 0, processed logprobs are those of temperature 1 in some engines (vLLM), and in
# others those of a distribution that has one token left. This marks the readings of the second
# kind.
ONE_HOT = ", one-hot when greedy"

# An error this many times its measured allowance is proof by itself; smaller ones count by their
# rate. A logit tolerance is no measurement, and twice that is proof.
GROSS = 3
# The mean error may be this many times the low-precision copy's. It is twice the factor allowed to
# the bets, because a few uncertain tokens make up most of the sum.
_MEAN_FACTOR = 4
_JUMP_SIZES = 0.03 * 2.0 ** np.arange(10)  # in nats; with a router, errors are counted by size
_MOST_ALTERNATIVES = 32


@dataclass(frozen=True)
class Misfits:
    """The chosen tokens' values in one batch of lines, kept to explain those that are wrong."""

    rows: dict[int, list[tuple[float, float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )  # by line: reported, raw, allowance
    first: list[Line] = field(default_factory=list)


def reports_values(line: Line) -> bool:
    generation = line.generation
    entries = generation.logprobs or generation.top_logprobs
    # A count that differs is reported by itself; pairing the entries off would be a guess.
    return bool(entries) and len(entries or ()) == len(generation.token_ids or ())


def _kind(line: Line) -> ValueKind:
    if line.trust == "text":
        return "text"
    if line.skip_reason == PROMPT:
        return "prompt"
    return "unstated" if line.skip_reason == NO_TEMPERATURE else "output"


def record_values(
    totals: Totals, distributions: Mapping[str, TargetDistributions], misfits: Misfits
) -> None:
    """`distributions` holds one block's, by order."""
    first = next(iter(distributions.values()))
    block = first.block
    tokens, reported = _reported(block)
    rows = np.asarray(~np.isnan(reported).all(-1))
    if not rows.any():
        return
    fresh = rows & block.fresh
    found = ValueTotals(tokens=int(rows.sum()), distinct=int(fresh.sum()))
    raw = _Reading.of(block.target, block.low_precision, 1.0, tokens, first)
    readings = {"raw": raw}
    for order, each in distributions.items():
        tempered = raw
        if block.settings.active():
            tempered = _Reading.of(
                each.logits, each.low_precision_logits, each.temperature, tokens, each
            )
        readings[f"tempered/{order}"] = tempered
        readings[f"processed/{order}"] = processed = tempered.filtered(each, tokens, reported)
        if block.settings.greedy:
            processed = processed.certain(tokens)
        one_hot = f"processed/{order}{ONE_HOT}"
        found.readings[one_hot], _ = processed.compared(block, tokens, reported, fresh)
    unexplained = rows.copy()
    for name, reading in readings.items():
        found.readings[name], wrong = reading.compared(block, tokens, reported, fresh)
        unexplained &= wrong
    found.unexplained = int(unexplained.sum())
    found.zeros = int((unexplained & (reported[:, 0] == 0)).sum())
    totals.values[_kind(block.places[0][0])].add(found)
    for row in np.flatnonzero(rows).tolist():
        line = block.places[row][0]
        misfits.rows[line.number] += (
            [] if line.skip_reason == PROMPT else [raw.chosen(row, reported)]
        )
        if unexplained[row] and line.skip_reason != PROMPT and not misfits.first:
            misfits.first.append(line)


@dataclass(frozen=True)
class _Reading:
    """`[T, N]` each: the range that a convention puts each reported value in, and its slack."""

    low: Floats
    high: Floats
    rounding: Floats  # an error up to this is rounding
    allowed: Floats  # one beyond this counts towards a fail
    gross: Floats  # one beyond this is proof
    fixed: Floats  # the part of `allowed` that is not measured
    usual: Floats | None  # the size of error that rounding gives on average
    copy_error: Floats | None

    @classmethod
    def of(
        cls,
        logits: Tensor,
        low_precision: Tensor | None,
        temperature: float,
        tokens: Tensor,
        distributions: TargetDistributions,
    ) -> "_Reading":
        def values(rows: Tensor) -> Floats:
            picked = (rows / temperature).log_softmax(-1).gather(-1, tokens)
            return to_numpy(picked.clamp(min=LOWEST))

        exact = values(logits)
        dtype = distributions.allowance.dtype or torch.float32
        stored = torch.finfo(dtype).eps * np.abs(exact)  # the logprob itself may be held in it
        allowance, scale = distributions.allowance, distributions.stretch / temperature
        limit, stated = allowance.margin * scale, allowance.margin * allowance.systematic * scale
        measured = np.maximum(
            to_numpy(distributions.measured) / temperature, FLOAT32_MARGIN * scale
        )
        error = None if low_precision is None else np.abs(values(low_precision) - exact)
        slack = stored if error is None else stored + 2 * error
        usual = None if error is None else _MEAN_FACTOR * error + stored + FLOAT32_MARGIN
        if usual is not None and allowance.systematic < 1:  # the larger allowance wins
            usual = np.maximum(usual, limit)
        return cls(
            low=exact,
            high=exact,
            rounding=np.maximum(measured, stated) + slack,
            allowed=np.maximum(measured, limit) + slack,
            gross=np.maximum(GROSS * (measured + slack), limit + slack),
            fixed=limit + stored,
            usual=usual,
            copy_error=error,
        )

    def filtered(
        self, distributions: TargetDistributions, tokens: Tensor, reported: Floats
    ) -> "_Reading":
        """Renormalised over the kept tokens, whichever of them rounding lets in."""
        if distributions.near_cutoff is None:
            return self
        least, _, most = (
            np.log(to_numpy(mass).clip(min=1e-30))[:, None] for mass in distributions.mass_range
        )
        sure = to_numpy((distributions.p - distributions.near_cutoff).gather(-1, tokens)) > 0
        low = np.where(~sure & (reported <= LOWEST), LOWEST, self.low - most)
        return replace(self, low=low, high=np.minimum(self.high - least, 0))

    def certain(self, tokens: Tensor) -> "_Reading":
        """All of the mass on the chosen token. Whether that is the best one, `greedy` judges."""
        values = np.where(to_numpy(tokens == tokens[:, :1]), 0.0, LOWEST)
        return replace(self, low=values, high=values)

    def chosen(self, row: int, reported: Floats) -> tuple[float, float, float]:
        return reported[row, 0], self.low[row, 0], self.allowed[row, 0]

    def compared(
        self, block: ScoredBlock, tokens: Tensor, reported: Floats, fresh: np.ndarray
    ) -> tuple[ReadingTotals, np.ndarray]:
        """The errors, and the rows that do not fit."""
        error = np.maximum(self.low - reported, reported - self.high)
        error[:, -1] = (self.low - reported)[:, -1]  # an unlisted token may be any amount lower
        error = np.nan_to_num(error).clip(min=0)
        excess = error / self.allowed
        worst, gross = excess.max(-1), (error > self.gross).any(-1)
        totals = ReadingTotals(
            misfits=Occurrences(int((worst > 1).sum())),
            gross=Occurrences(int(gross.sum())),
            omissions=int(((worst > 1) & (excess[:, :-1].max(-1) <= 1)).sum()),
            distinct_misfits=int((worst > 1)[fresh].sum()),
            doubtful=int((error > self.rounding)[fresh].any(-1).sum()),
            error=float(error[fresh, 0].sum()),
        )
        if self.copy_error is not None:
            honest = np.where(np.isnan(reported), 0, self.copy_error)
            totals.jumps, totals.copy_jumps = (
                (sizes[fresh].max(-1, keepdims=True) > _JUMP_SIZES).sum(0).astype(float)
                for sizes in (error - self.fixed, honest)
            )
        if self.usual is not None:
            totals.usual_error = float(self.usual[fresh, 0].sum())
            totals.allowed = float(self.allowed[fresh, 0].sum())
        for found, rows in ((totals.gross, gross), (totals.misfits, worst > 1)):
            for row in np.flatnonzero(rows)[:1]:
                at = row, 0 if excess[row, 0] > 1 else excess[row].argmax()
                line, index = block.places[row]
                said = f"has logprob {reported[at]:.4f}"
                if at[1] == reported.shape[1] - 1:
                    said = f"is missing from top logprobs that go down to {reported[at]:.4f},"
                text = (
                    f"id {int(tokens[at])} {said} where the model gives {self.low[at]:.4f} "
                    f"(allowed {self.allowed[at]:.2g})"
                )
                pair = (float(self.low[at]), float(reported[at])) if at[1] == 0 else ()
                found.first = line.example(index, text, *pair)
        return totals, worst > 1


def _reported(block: ScoredBlock) -> tuple[Tensor, Floats]:
    """`[T, N]`: the chosen token and then its alternatives, with their values; NaN pads.

    The last column is the model's best unlisted token, with the most that the list leaves it.
    """
    vocabulary = block.target.shape[-1]
    rows: list[list[tuple[int, float]]] = []
    unlisted = []
    for (line, index), best in zip(block.places, _best_tokens(block), strict=True):
        generation, token = line.generation, line.tokens[index]
        known = reports_values(line)
        value = logprob_at(generation, index) if known else None
        entry = (entry_at(generation.top_logprobs, index) if known else None) or {}
        others = [item for item in entry.items() if item[0] < vocabulary][:_MOST_ALTERNATIVES]
        rows.append([(token, entry.get(token, np.nan) if value is None else value), *others])
        # A list that names tokens by text loses those that cannot be told apart.
        whole = generation.token_texts is None
        unlisted.append(_best_unlisted(best if whole else [], token, entry))
    width = max(map(len, rows))
    padded = (row + [(0, np.nan)] * (width - len(row)) for row in rows)
    table = np.array([[*row, last] for row, last in zip(padded, unlisted, strict=True)])
    tokens = torch.from_numpy(table[..., 0].astype(np.int64)).to(block.target.device)
    return tokens, table[..., 1].clip(min=LOWEST)


def _best_tokens(block: ScoredBlock) -> list[list[int]]:
    """Of each row, best first; none where the settings may put them in another order."""
    settings = block.settings
    listed = any(line.generation.top_logprobs for line, _ in block.places)
    if not listed or settings.penalised or settings.logit_bias or settings.min_new_tokens:
        return [[] for _ in block.places]
    return block.target.topk(min(_MOST_ALTERNATIVES, block.target.shape[-1])).indices.tolist()


def _best_unlisted(best: Sequence[int], chosen: int, entry: Listing) -> tuple[int, float]:
    # The chosen token is often listed wherever it ranks, so it does not mark the list's end.
    end = min((value for token, value in entry.items() if token != chosen), default=np.nan)
    missing = (token for token in best if token not in entry and token != chosen)
    return next(((token, end) for token in missing), (0, np.nan))


def record_displacements(totals: DisplacementTotals, misfits: Misfits) -> None:
    """Count the lines whose wrong values are right for a neighbouring position, or another line."""
    lines = {number: np.array(rows).T for number, rows in misfits.rows.items() if rows}
    wrong = [n for n, (said, raw, allowed) in lines.items() if not _fits(said, raw, allowed)]
    for number in wrong[:64]:
        said, raw, allowed = lines[number]
        totals.wrong += 1
        if _fits(said[1:], raw[:-1], allowed[:-1]) or _fits(said[:-1], raw[1:], allowed[1:]):
            totals.shifted += 1
        elif any(_fits(said, *lines[other][1:]) for other in wrong[:256]):
            totals.swapped += 1


def _fits(said: Floats, raw: Floats, allowed: Floats) -> bool:
    shared = min(len(said), len(raw))
    return shared > 0 and not (np.abs(said[:shared] - raw[:shared]) > allowed[:shared]).any()


def other_starts(line: Line, bos: int | None) -> Sequence[list[int]]:
    """The prompt with one BOS token more, and with one fewer."""
    if bos is None:
        return []
    shorter = [line.prompt[1:]] if line.prompt[0] == bos and len(line.prompt) > 1 else []
    return [[bos, *line.prompt], *shorter]
