"""Which pairs of outputs can be compared, and an account of those that cannot."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from losscheck.judges.greedy.outputs import ROLES, greedy_settings
from losscheck.judges.greedy.pairing import Pair, first_difference
from losscheck.judges.greedy.prefixes import choosers
from losscheck.judges.results import Results
from losscheck.report.coverage import Coverage
from losscheck.transcript import Generation
from losscheck.transcript.stated import describe_unapplied, unapplied

_OPENING = 4096  # characters, within which an error page says what it is
_STATUS = (
    r"(?:\b[45]\d\d\b|not found|bad gateway|bad request|forbidden|unauthori[sz]ed|not allowed"
    r"|service (?:temporarily )?unavailable|gateway time-?out|server error|too many requests)"
)
_HTML_ERROR = re.compile(
    rf"\s*<(?:!doctype|html|head|body|\?xml).*?<(?:title|h1)[^>]*>[^<]*(?:{_STATUS}|\berror\b)",
    re.IGNORECASE | re.DOTALL,
)
# The whole text, as web frameworks, proxies, curl and Python write it.
_PLAIN_ERROR = re.compile(
    rf"\s*(?:(?:http\S*\s+|error:?\s+)?(?:[45]\d\d:?\s+)?(?:internal |page |method )?"
    rf"(?!\d){_STATUS}\.?\s*$|HTTP/[\d.]+ [45]\d\d\b|curl: \(\d+\)|upstream connect error"
    r"|no healthy upstream|Traceback \(most recent call last\)|error(?: code)?: [^\n]*\s*$)",
    re.IGNORECASE,
)
_ERROR_KEYS = {"error", "errors", "detail"}
_STATUS_KEYS = {"message", "msg", "code", "status", "statusCode", "type", "param", "object"}
_SHOWN = 20  # numbers of prompts in a message


@dataclass(frozen=True)
class Screened:
    given: int
    answered: Mapping[int, Pair]  # by the number of the prompt
    comparable: Mapping[int, Pair]
    problems: Mapping[int, str]  # why each of the others is not

    def account(self) -> Results:
        """The coverage, and a finding that names each prompt that was left out."""
        outputs = [generation for pair in self.comparable.values() for generation in pair]
        lengths = [sum(map(len, generation.turns())) for generation in outputs]
        prompts = (g.prompt_token_count or len(g.prompt_token_ids or ()) for g in outputs)
        named = (name for generation in outputs for name in greedy_settings(generation).active())
        first = next(iter(self.problems.values()), None)
        coverage = Coverage(
            scenario="outputs",
            check="greedy",
            planned=self.given,
            sent=self.given,
            answered=len(self.answered),
            judged=len(self.comparable),
            tokens=sum(lengths),
            problem=first,
            longest_prompt=max(prompts, default=0),
            longest_output=max(lengths, default=0),
            settings=list(dict.fromkeys(named)),
        )
        results = Results(coverage=[coverage])
        names = [unapplied(one) + unapplied(other) for one, other in self.answered.values()]
        if count := sum(map(bool, names)):
            results.notes.append(describe_unapplied(set().union(*names), count, self.given))
        if parted := sum(map(_given_other_tokens, self.comparable.values())):
            message = (
                f"On {parted:,} of {self.given:,} prompts the two sides were given different "
                "masked tokens, so their outputs are compared only up to there."
            )
            results.add("greedy", "warning", message, scenario="masked tokens")
        if numbers := list(self.problems):
            shown = ", ".join(map(str, numbers[:_SHOWN])) + ", ..." * (len(numbers) > _SHOWN)
            message = f"Not compared: prompt{'s' * (len(numbers) > 1)} {shown}. {first}"
            details = {"prompts": numbers}
            verdict = "warning" if len(self.answered) == self.given else "inconclusive"
            results.add("greedy", verdict, message, scenario="left out", details=details)
        return results


def screen(pairs: Sequence[Pair]) -> Screened:
    answered, comparable, problems = {}, {}, {}
    for number, pair in enumerate(pairs):
        failures = [(role, _failure(each)) for role, each in zip(ROLES, pair, strict=True)]
        if failed := [f"the {role} {failure}" for role, failure in failures if failure]:
            problems[number] = f"On prompt {number} {failed[0]}."
            continue
        answered[number] = pair
        if names := unapplied(pair[0]) + unapplied(pair[1]):
            problems[number] = f"On prompt {number} losscheck cannot apply {names[0][:60]}."
        elif any(each.masked and not each.turns() for each in pair):
            problems[number] = f"On prompt {number} the mask leaves no token to judge."
        elif any(map(_says_anything, pair)):
            comparable[number] = pair
        else:
            problems[number] = f"On prompt {number} both outputs are empty."
    return Screened(len(pairs), answered, comparable, problems)


def _given_other_tokens(pair: Pair) -> bool:
    index = first_difference(*(each.as_evidence().token_ids or [] for each in pair))
    return index is not None and not choosers(pair, index)


def _says_anything(generation: Generation) -> bool:
    texts = (generation.text, generation.reasoning)
    return bool(
        generation.token_ids or generation.token_texts or any(t and t.strip() for t in texts)
    )


def _failure(generation: Generation) -> str | None:
    if generation.failure:
        return f"has no output: {generation.failure}"
    # A model may write any of these. Then its reply has tokens, or says why it ended.
    bare = not (generation.token_ids or generation.token_texts or generation.finish_reason)
    if bare and _is_an_error(text := generation.text or ""):
        return f"holds an error message, not an output: {' '.join(text[:200].split())[:80]!r}"
    return None


def _is_an_error(text: str) -> bool:
    opening = text[:_OPENING]
    if _HTML_ERROR.match(opening) or _PLAIN_ERROR.match(opening):
        return True
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        return False
    if not isinstance(body, dict):
        return False
    only_a_status = not body.keys().isdisjoint({"message", "msg"}) and body.keys() <= _STATUS_KEYS
    return only_a_status or any(body.get(key) for key in _ERROR_KEYS)
