"""What became of an audit's requests or lines, counted for each kind of them."""

from collections.abc import Iterable

from losscheck.judges.counting import active_settings, counted
from losscheck.judges.losses import is_greedy
from losscheck.judges.options import LEAST_TOKENS
from losscheck.judges.results import Results
from losscheck.report.coverage import Coverage
from losscheck.transcript import Generation

GREEDY, SAMPLED, UNSEEDED = "greedy outputs", "sampled outputs", "no seed"


def count_requests(lines: Iterable[Generation], at_once: int, results: Results) -> None:
    """A source that fails every request of one kind must not hide among the other kinds."""
    kinds: dict[str, list[Generation]] = {}
    for line in lines:
        if line.refused:
            results.untested.append(f"{line.refused}, which the server refused: {line.failure}")
        else:
            kinds.setdefault(_kind_of(line), []).append(line)
    counts = [_counted(kind, group) for kind, group in kinds.items()]
    _add([each.model_copy(update={"rows_at_once": at_once}) for each in counts], results)


def count_lines(lines: Iterable[Generation], results: Results) -> None:
    """`lines` is read twice. A failure that a file records is no error of this run."""
    counts = [
        _counted(kind, (line for line in lines if is_greedy(line) == greedy and _is_meant(line)))
        for kind, greedy in ((GREEDY, True), (SAMPLED, False))
    ]
    _add([each.model_copy(update={"answered": each.sent}) for each in counts if each.sent], results)


def _is_meant(line: Generation) -> bool:
    """Whether it was meant to be judged. A trainer drops a rollout by masking all of it."""
    return not line.refused and not (line.masked and not line.turns())


def _kind_of(line: Generation) -> str:
    if is_greedy(line):
        return GREEDY
    names = "+".join(active_settings(line))
    kind = f"outputs with {names}" if names else SAMPLED
    return kind if "seed" in line.settings else f"{kind}, {UNSEEDED}"


def _counted(kind: str, lines: Iterable[Generation]) -> Coverage:
    seen: set[int] = set()
    repeated = 0

    def tokens_of(line: Generation) -> int:
        nonlocal repeated
        count = len(line.token_ids or line.token_texts or (line.text or "").split())
        count = count if line.mask is None else sum(line.mask)
        if kind == GREEDY:  # the same greedy output again is no new evidence
            key = hash(repr((line.prompt_token_ids, line.prompt, line.token_ids, line.text)))
            repeated += count * (key in seen)
            seen.add(key)
        return count

    coverage = counted(kind, "greedy" if kind == GREEDY else "distribution", lines, tokens_of)
    return coverage.model_copy(update={"tokens": coverage.tokens - repeated})


def _add(counts: list[Coverage], results: Results) -> None:
    """The sampled judge knows when it has enough. Greedy tokens by themselves need a minimum."""
    for each in counts:
        if each.scenario == GREEDY and len(counts) == 1:
            each = each.model_copy(update={"tokens_needed": LEAST_TOKENS})
        elif each.scenario == GREEDY and each.tokens < LEAST_TOKENS:
            needs = f"where a verdict on greedy decoding takes {LEAST_TOKENS}"
            results.untested.append(f"greedy: only {each.tokens:,} tokens were judged, {needs}")
        if lost := each.sent - each.judged:
            problem = f" The first problem: {each.problem}" if each.problem else ""
            results.notes.append(
                f"{lost:,} of {each.sent:,} requests in [{each.scenario}] gave nothing to judge."
                + problem
            )
        results.coverage.append(each)
