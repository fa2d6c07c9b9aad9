"""Counting what became of some requests, and how far they reached."""

from collections.abc import Callable, Iterable

from losscheck.report.coverage import Coverage
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.transcript import Generation

_NAMED = (*SETTING_NAMES[: SETTING_NAMES.index("min_p") + 1], "grammar")
_OFF = Settings()


def known_tokens(line: Generation) -> int:
    """How many of its tokens are known to be the subject's own."""
    if line.mask and line.output_is_exact:
        return sum(line.mask)
    return len(line.token_ids or ()) if line.output_is_exact else line.exact_tokens or 0


def counted(
    scenario: str,
    check: str,
    lines: Iterable[Generation],
    tokens_of: Callable[[Generation], int] = known_tokens,
) -> Coverage:
    """Each line stands for a request that was sent. `tokens_of` says how much of it was judged."""
    sent = answered = judged = tokens = longest_prompt = longest_output = 0
    problem, settings = None, dict[str, None]()
    for line in lines:
        sent += 1
        if line.failure:
            problem = problem or line.failure
            continue
        answered += 1
        count = tokens_of(line)
        # Many servers leave out the token that ends an output, which may be its only one.
        if not count and not (line.finish_reason == "stop" and not line.text):
            continue
        judged, tokens = judged + 1, tokens + count
        prompt = line.prompt_token_count or len(line.prompt_token_ids or ())
        longest_prompt, longest_output = max(longest_prompt, prompt), max(longest_output, count)
        settings |= dict.fromkeys(active_settings(line))
    return Coverage(
        scenario=scenario,
        check=check,
        planned=sent,
        sent=sent,
        answered=answered,
        judged=judged,
        tokens=tokens,
        problem=problem,
        longest_prompt=longest_prompt,
        longest_output=longest_output,
        settings=[*settings],
    )


def active_settings(line: Generation) -> list[str]:
    """Those that shape its distribution."""
    stated = line.settings
    return [name for name in _NAMED if stated.get(name) not in (None, getattr(_OFF, name))]
