"""A greedy token against its own top logprobs, which needs no model."""

from collections.abc import Iterable

from losscheck.judges.greedy.lists import grid_of, usable_lists
from losscheck.judges.rounding import Precision, cause_of
from losscheck.report import Finding, Witness
from losscheck.transcript import Generation

_PRINTED = 0.01  # a list written to two decimals can misorder two tokens by this much


def own_slack(precision: Precision) -> float:
    """A greedy decoder takes the top of its own list however it rounds, so no dtype widens this."""
    return max(_PRINTED, precision.logit_tolerance or 0.0)


def judge_own_choices(
    numbered: Iterable[tuple[int, Generation]], precision: Precision, role: str = ""
) -> Finding | None:
    """None if nothing strays, and most tokens have no list."""
    count, listed, strays = 0, 0, []
    for number, generation in numbered:
        count += sum(map(len, generation.turns()))
        for index, top in usable_lists(generation).items():
            token = (generation.token_ids or [])[index]
            gap = max(top.values()) - top.get(token, min(top.values()))
            listed += 1
            if gap > own_slack(precision):
                # An engine may score its output in a second pass, which rounds in its own way.
                proven = cause_of(gap, precision.unmeasured, grid_of(top)) == "fault"
                strays.append((proven, gap, number, index, generation))
    if not strays and 2 * listed <= count:
        return None
    tokens = f"{listed:,} greedy tokens" + (f" of the {role}" if role else "")
    finding = Finding(
        check="greedy",
        scenario=role,
        verdict="pass",
        message=f"Each of {tokens} is the best in its own top logprobs, to within "
        f"{own_slack(precision):g}. That does not test the model behind them.",
        details={"tokens": listed},
    )
    if not strays:
        return finding
    proven, gap, number, index, generation = max(strays, key=lambda stray: stray[:2])
    ids = generation.token_ids or []
    message = (
        f"{len(strays):,} of {tokens} are not the best in their own top logprobs; token {index} of "
        f"prompt {number} lies {gap:.3g} nats below. A lenient verifier, sampling or an unrecorded "
        "penalty does that."
    )
    witness = Witness(
        prompt=generation.prompt_token_ids or [], prefix=ids[:index], token=ids[index]
    )
    return finding.model_copy(
        update={
            "verdict": "fail" if proven else "inconclusive",
            "message": message if proven else f"{message} --model would settle it.",
            "witness": witness,
        }
    )
