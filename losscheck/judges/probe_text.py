"""Whether a reply's text is what its ids spell. On a probe, each id is one letter or the EOS."""

from collections.abc import Sequence

from losscheck.probes.tokens import EOS, EOS_ID, LIVE_IDS
from losscheck.report import Finding, Witness
from losscheck.transcript import Generation

_QUOTED = 24  # characters on each side of the first that differs


def judge_text(generations: Sequence[Generation]) -> list[Finding]:
    """Other ids than the probe's are left to the `support` check."""
    lines = [
        line
        for line in generations
        if line.text is not None and line.output_is_exact and _is_live(line)
    ]
    wrong = [line for line in lines if not _is_spelled(line)]
    if not wrong:
        return []
    line = wrong[0]
    text, letters = _text(line), _letters(line)
    pairs = enumerate(zip(text, letters, strict=False))
    index = next((i for i, (one, other) in pairs if one != other), min(len(text), len(letters)))
    near = slice(max(index - _QUOTED, 0), index + _QUOTED)
    message = (
        f"In {len(wrong):,} of {len(lines):,} replies the text is not what the ids spell. Around "
        f"token {index}, one has the text {text[near]!r} and the ids of {letters[near]!r}."
    )
    witness = Witness(prompt=line.prompt_token_ids or [], prefix=(line.token_ids or [])[:index])
    return [wrong_text(message, witness)]


def wrong_text(message: str, witness: Witness) -> Finding:
    """It falls under `stopping`, which already holds the text against the ids at a stop string."""
    return Finding(
        check="stopping",
        verdict="fail",
        message=message,
        witness=witness,
        details={"aspect": "text"},
    )


def _is_live(line: Generation) -> bool:
    return set(line.token_ids or ()) <= set(LIVE_IDS)


def _is_spelled(line: Generation) -> bool:
    """Engines differ in how much of a stop they leave in the text, and in the ids."""
    text, letters = _text(line), _letters(line)
    if line.settings.get("stop"):
        return letters.startswith(text) or text.startswith(letters)
    ends_on_a_letter = letters and ord(letters[-1]) in line.settings.get("eos_token_ids", ())
    return text == letters or bool(ends_on_a_letter and text == letters[:-1])


def _text(line: Generation) -> str:
    """A server may print the EOS, and a tokenizer may put a space before the first word."""
    return (line.text or "").replace(EOS, "").removeprefix(" ")


def _letters(line: Generation) -> str:
    return "".join(chr(token) for token in line.token_ids or () if token != EOS_ID)
