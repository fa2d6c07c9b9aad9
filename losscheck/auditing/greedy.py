"""The `greedy` check on the temperature-0 lines of an audit."""

from collections.abc import Sequence

from losscheck.auditing.options import AuditOptions, Results
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.greedy.lists import grid_of, usable_lists
from losscheck.report import Witness
from losscheck.transcript import Generation

_PRINTED = 0.01  # a list written to two decimals can misorder two tokens by this much


def check_greedy(lines: Sequence[Generation], options: AuditOptions, results: Results) -> None:
    if options.target is None:
        _by_own_logprobs(lines, options, results)
        return
    judgement = judge_greedy(
        lines,
        options.target,
        dtype=options.dtype,
        logit_tolerance=options.logit_tolerance,
        alpha=options.share("greedy"),
        progress=options.progress,
    )
    results.findings += [finding for finding in judgement.findings if finding.check == "greedy"]
    results.notes += judgement.notes
    results.untested += judgement.untested


def _by_own_logprobs(lines: Sequence[Generation], options: AuditOptions, results: Results) -> None:
    gaps = []
    for line in lines:
        for index, listed in usable_lists(line).items():
            token = (line.token_ids or [])[index]
            gap = max(listed.values()) - listed.get(token, min(listed.values()))
            # An engine may score its output in a second pass, which rounds in its own way.
            proven = gap > 2 * max(options.path_tolerance, grid_of(listed))
            gaps.append((proven, gap, index, line))
    if 2 * len(gaps) <= sum(len(line.token_ids or ()) for line in lines):
        message = "Most greedy tokens have no top logprobs to be judged by. Give --model."
        results.add("greedy", "inconclusive", message)
        return
    proven, gap, index, line = max(gaps, key=lambda each: each[:2])
    if gap <= _PRINTED:
        message = (
            f"Each of {len(gaps):,} greedy tokens is the best in its own top logprobs. That does "
            "not test the model behind them."
        )
        results.add("greedy", "pass", message)
        return
    tokens = line.token_ids or []
    message = (
        f"{sum(each[1] > _PRINTED for each in gaps):,} of {len(gaps):,} greedy tokens are not the "
        f"best in their own top logprobs; one lies {gap:.3g} nats below it."
    )
    results.add(
        "greedy",
        "fail" if proven else "inconclusive",
        message if proven else f"{message} --model would settle it.",
        witness=Witness(
            prompt=line.prompt_token_ids or [], prefix=tokens[:index], token=tokens[index]
        ),
    )
