"""Judging outputs too long or too varied to repeat: every token is a draw from a known row.

Each token is placed on a ruler along which its row's tokens are laid end to end. For a correct
subject the places are independent and uniform, whatever the rows were, so they can be pooled.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.checks.harness.distribution import Rows
from losscheck.checks.harness.joint import with_inputs
from losscheck.checks.harness.outputs import (
    Violation,
    after,
    impossible_token,
    too_many,
    violation_findings,
)
from losscheck.checks.harness.run import LEAST_TOKENS, Run
from losscheck.checks.harness.sampling import order_details, settle
from losscheck.checks.harness.triggers import ABSENT, SHOWN
from losscheck.report import Finding, Witness
from losscheck.report.exhibits import against_the_target
from losscheck.stats.counts import cell_p_value, cell_tails, fit_p_value
from losscheck.stats.ruler import Ruler
from losscheck.stats.sequential import Decision, Tally

_EIGHTHS = np.linspace(0, 1, 9)
_TAILS = np.array([0, 1e-4, 1e-3, 1e-2, 0.1, 0.9, 0.99, 0.999, 0.9999, 1])
_BY_P, _BY_RATIO, _BY_ID = "from least to most likely", "by q/p", "by id"

# A row with more mass than this on the edge of a filter is left out. That depends on the row and
# not on the token drawn, so it biases nothing. The rest add their slack to the tolerance.
_MOST_SLACK = 1e-3

THIN_TAIL = (
    "unlikely tokens are too rare: a filter or a lower temperature that was not asked for, or a "
    "tail lost to rounding."
)

_WITHOUT_DISTRIBUTION = 512  # the tokens to draw in a scenario that judges no distribution


class _AllOnAnEdge(Exception):
    """Every row is left out for its slack, so more draws would show nothing."""


@dataclass(frozen=True)
class Contexts:
    """The target's rows, the draft's if there are any, and how to name one of them."""

    rows: Rows
    q: NDArray | None = None
    name: str | None = None  # set if the same rows are drawn from again and again

    @functools.cached_property
    def rulers(self) -> dict[str, Ruler]:
        p = self.rows.p
        ids = np.broadcast_to(np.arange(p.shape[-1], dtype=np.int32), p.shape)
        rulers = {_BY_P: Ruler(p, p), _BY_ID: Ruler(ids, p)}
        if self.q is not None:
            rulers[_BY_RATIO] = Ruler(self.q / np.maximum(p, 1e-300), p)
        return rulers


@dataclass(frozen=True)
class Draws:
    contexts: Mapping[str, Contexts]  # for each order of the settings
    rows: NDArray  # [N]: the row that each token was drawn from
    tokens: NDArray  # [N]
    place: Callable[[int], tuple[Sequence[int], Sequence[int], str]]  # prompt, prefix and a remark
    group: str = ""  # draws of one group are also tested apart from the rest


def row_group(row: int, rows: int) -> str:
    """The group for a row of a batch. Mistakes in indexing strike at its ends."""
    return {rows - 1: "in the last row", 0: "in the first row"}.get(row, "in inner rows")


@dataclass(frozen=True)
class Stream:
    # About that many more tokens, and the rules broken on the way. At least one output is drawn.
    draw: Callable[[int], tuple[list[Draws], list[Violation]]]
    orders: Mapping[str, list[str]]
    rounding: float  # the TV that rounding in this dtype can cause at one token
    inputs: Callable[[], str]  # those that have been answered, in words
    least_samples: int = 0


@dataclass
class _Evidence:
    """All that has been drawn so far, as seen under one order of the settings."""

    places: dict[tuple[str, str], list[NDArray]] = field(default_factory=lambda: defaultdict(list))
    repeated: dict[tuple[str, str], tuple[Rows, NDArray]] = field(default_factory=dict)
    impossible: Violation | None = None  # the first of `impossibles`
    impossibles: int = 0
    slack: float = 0.0
    tokens: int = 0

    def add(self, draws: Draws, contexts: Contexts, jitter: NDArray) -> None:
        rows = contexts.rows
        bad = ~rows.possible[draws.rows, draws.tokens]
        self.impossibles += int(bad.sum())
        if bad.any() and not self.impossible:
            prompt, prefix, remark = draws.place(int(bad.argmax()))
            self.impossible = impossible_token(prompt, prefix, int(draws.tokens[bad][0]), remark)
        usable = rows.slack[draws.rows] <= _MOST_SLACK
        index, tokens = draws.rows[usable], draws.tokens[usable]
        self.slack += float(rows.slack[index].sum())
        self.tokens += len(tokens)
        for name, ruler in contexts.rulers.items():
            self.places[name, draws.group].append(ruler.place(index, tokens, jitter[usable]))
        if contexts.name:
            empty = (rows, np.zeros(rows.p.shape, dtype=int))
            _, counts = self.repeated.setdefault((contexts.name, draws.group), empty)
            np.add.at(counts, (draws.rows, draws.tokens), 1)

    def tallies(self, tolerance: float) -> list[Tally]:
        allowed = tolerance + self.slack / max(self.tokens, 1)
        tallies = []
        for order in sorted({order for order, _ in self.places}):
            groups = {
                g: np.concatenate(v) for (o, g), v in sorted(self.places.items()) if o == order
            }
            pooled = np.concatenate(list(groups.values()))
            name = f"8 bins of tokens ordered {order}"
            tallies.append(_binned(name, pooled, _EIGHTHS, allowed, bounds=order == _BY_P))
            tallies.append(
                _binned(f"the extremes of tokens ordered {order}", pooled, _TAILS, allowed)
            )
            for group, places in groups.items() if len(groups) > 1 else ():
                most = tolerance + (_MOST_SLACK if self.slack else 0)
                tallies.append(_binned(f"{name}, {group}", places, _EIGHTHS, most))
        for (name, group), (rows, counts) in sorted(
            self.repeated.items(), key=lambda item: item[0]
        ):
            tallies += [
                Tally(
                    f"the tokens of {name} {row}, {group}".rstrip(", "),
                    counts[row].copy(),
                    p,
                    tolerance + slack,
                )
                for row, (p, slack) in enumerate(zip(rows.p, rows.slack, strict=True))
            ]
        return tallies


def judge_tokens(run: Run, stream: Stream) -> Iterator[Finding]:
    evidence = {distribution: _Evidence() for distribution in stream.orders}
    violations: list[Violation] = []
    tolerance = run.tolerance(stream.rounding)
    drawn = 0

    def tallies_at(size: int) -> dict[str, list[Tally]]:
        nonlocal drawn
        # Rows may be left out and outputs may be empty, so allow for more rounds, but not for ever.
        for _ in range(8):
            if (missing := size - min(seen.tokens for seen in evidence.values())) <= 0:
                break
            batch, broken = stream.draw(missing)
            violations.extend(dict.fromkeys(broken))
            for draws in batch:
                drawn += len(draws.tokens)
                jitter = run.rng.random(len(draws.tokens))
                for distribution, seen in evidence.items():
                    seen.add(draws, draws.contexts[distribution], jitter)
        if drawn >= LEAST_TOKENS and not all(seen.tokens for seen in evidence.values()):
            raise _AllOnAnEdge
        return {
            distribution: seen.tallies(tolerance) or [_NOTHING]
            for distribution, seen in evidence.items()
        }

    finding = None
    try:
        # A rare impossible token needs the full sample too, reported or not.
        if "distribution" in run.scenario.checks and (
            run.wants("distribution") or run.wants("support")
        ):
            finding = settle(
                run,
                tallies_at,
                np.diff(_EIGHTHS),
                least=stream.least_samples,
                explain=explain_tallies,
                orders=stream.orders,
            )
        else:
            tokens = max(stream.least_samples, _WITHOUT_DISTRIBUTION)
            tallies_at(min(tokens, run.options.max_samples or tokens))
    except _AllOnAnEdge:
        run.untested.append("its distribution, since rounding decides too much at a filter's edge")
    run.calls.tokens += drawn
    if not (finding and run.wants("distribution")):  # else its bound says whether they are enough
        run.calls.tokens_needed = LEAST_TOKENS
    refuted = {
        distribution: seen.impossible
        for distribution, seen in evidence.items()
        if seen.impossible and too_many(run, seen.impossibles, drawn)
    }
    if len(refuted) == len(evidence):
        violations += refuted.values()
    elif finding and isinstance(fitting := finding.details.get("orders"), list):
        # An order under which some token was impossible does not fit, however rare the token.
        distributions = [
            distribution
            for distribution in evidence
            if distribution in fitting and distribution not in refuted
        ]
        details = finding.details | order_details(stream.orders, distributions)
        finding = finding.model_copy(update={"details": details})
    if finding:
        yield with_inputs(finding, stream.inputs())
    yield from violation_findings(run, violations, f"{drawn:,} tokens")


_NOTHING = Tally("no tokens", np.zeros(8, dtype=int), np.diff(_EIGHTHS), 0.0, bounds=True)


def _binned(
    name: str, places: NDArray, edges: NDArray, tolerance: float, bounds: bool = False
) -> Tally:
    counts = np.bincount(np.searchsorted(edges[1:-1], places, "right"), minlength=len(edges) - 1)
    return Tally(name, counts, np.diff(edges), tolerance, bounds)


def explain_tallies(decision: Decision) -> dict[str, Any]:
    """The fields of a finding that say where it is furthest off."""
    fields = _furthest_cell(decision)
    if row := _only_row(decision.looks[-1].tallies):
        fields["cause"] = f"only {row} of a batch."
    return fields


def _only_row(tallies: Sequence[Tally]) -> str | None:
    """The end of a batch that is off, if the other rows have as many samples and are not."""
    groups = [row_group(row, 3) for row in range(3)]
    own = {group: [t for t in tallies if t.samples and group in t.name] for group in groups}
    if not all(own.values()):
        return None
    p_values = {
        group: len(each) * min(fit_p_value(t.counts, t.probabilities, t.tolerance) for t in each)
        for group, each in own.items()
    }
    sizes = {group: sum(t.samples for t in each) for group, each in own.items()}
    off = min(groups, key=p_values.__getitem__)
    alone = all(p_values[g] > ABSENT and sizes[g] >= 0.9 * sizes[off] for g in groups if g != off)
    return off if alone and p_values[off] <= SHOWN else None


def _furthest_cell(decision: Decision) -> dict[str, Any]:
    # Not always the tally with the least p-value, whose bias may be spread thin over its cells.
    tally = min(
        (each for each in decision.looks[-1].tallies if each.samples),
        key=lambda each: cell_p_value(each.counts, each.probabilities, each.tolerance),
    )
    cell = int(cell_tails(tally.counts, tally.probabilities, tally.tolerance).argmin())
    expected, observed = tally.probabilities, tally.counts / tally.samples
    figures = (
        f"came up {tally.counts[cell]:,} times in {tally.samples:,}; the target gives "
        f"{expected[cell] * tally.samples:.3g}."
    )
    witness = Witness(expected=expected[cell], observed=observed[cell])
    if tally.name.endswith("sequences"):
        message = f"Among {tally.name}, number {cell} in the order of their ids {figures}"
        return {"message": message, "witness": witness}
    if "ordered" not in tally.name:
        return {
            "message": f"Among {tally.name}, token {cell} {figures}",
            "witness": witness.model_copy(update={"token": cell}),
        }
    edges = np.concatenate([[0], expected.cumsum()])
    labels = [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges)]
    lost = _BY_P in tally.name and edges[cell + 1] <= 0.125 and observed[cell] < expected[cell]
    return {
        "message": f"In {tally.name}, the mass from {labels[cell]} {figures}",
        "witness": witness,
        "cause": THIN_TAIL if lost else None,
        "charts": [against_the_target(tally.name, "mass", expected, observed, labels.__getitem__)],
    }


def judge_greedy(run: Run, stream: Stream, tokens: int) -> Iterator[Finding]:
    """Every token must be a maximiser of its row, to within rounding."""
    batch, violations = stream.draw(tokens)
    total = sum(len(draws.tokens) for draws in batch)
    for _ in range(LEAST_TOKENS):  # each gives a token, unless it is declined
        if violations or not (missing := tokens_missing(run, total)):
            break
        more, broken = stream.draw(missing)
        batch, violations = batch + more, violations + broken
        total += sum(len(draws.tokens) for draws in more)
    run.calls.tokens, run.calls.tokens_needed = run.calls.tokens + total, LEAST_TOKENS
    misses = {distribution: list(_misses(batch, distribution)) for distribution in stream.orders}
    fitting = [distribution for distribution in misses if not misses[distribution]]
    if fitting and total:
        message = f"All {total:,} tokens were the target's best."
        details = {"tokens": total} | order_details(stream.orders, fitting)
        finding = run.finding("greedy", "pass", message, details=details)
    elif fitting:
        finding = run.finding("greedy", "inconclusive", "The subject produced no tokens.")
    else:
        fewest = min(misses.values(), key=len)
        witness, best, remark = min(fewest, key=lambda miss: len(miss[0].prefix))
        message = (
            f"{after(witness.prompt, witness.prefix)}{remark}, token {witness.token} was emitted; "
            f"the target's best is {best}. {len(fewest):,} of {total:,} tokens were not the best, "
            "by more than rounding."
        )
        finding = run.finding("greedy", "fail", message, witness=witness)
    yield with_inputs(finding, stream.inputs())
    yield from violation_findings(run, violations, f"{total:,} tokens")


def tokens_missing(run: Run, tokens: int) -> int:
    """How many more a pass needs, as far as `max_samples` allows."""
    return max(0, min(LEAST_TOKENS, run.options.max_samples or LEAST_TOKENS) - tokens)


def _misses(batch: Sequence[Draws], distribution: str) -> Iterator[tuple[Witness, int, str]]:
    for draws in batch:
        rows = draws.contexts[distribution].rows
        for index in np.flatnonzero(~rows.possible[draws.rows, draws.tokens]):
            prompt, prefix, remark = draws.place(int(index))
            token = int(draws.tokens[index])
            witness = Witness(prompt=list(prompt), prefix=list(prefix), token=token, expected=0.0)
            yield witness, int(rows.p[draws.rows[index]].argmax()), remark
