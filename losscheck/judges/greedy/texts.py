"""Judging outputs that were saved as text, which other ids than the subject's can also spell."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from losscheck.judges.greedy.outputs import CONTEXT_TOKENS, GreedyOutput, encode_after, spell
from losscheck.judges.greedy.scorer import Assessed, GreedyScorer
from losscheck.judges.rounding import MarginNoise, Precision
from losscheck.models.compat import context_length
from losscheck.subjects.spelling import PART_OF_A_CHARACTER

_RESPELLINGS = 4  # rounds; each one scores the outputs that it changed again
_LONGEST_PIECE = 128  # the most tokens whose text one other token may cover


def assess_texts(
    scorer: GreedyScorer, outputs: Sequence[GreedyOutput], precision: Precision
) -> tuple[list[Assessed], MarginNoise]:
    """Assess `outputs`, first giving each text the ids that the model would have spelled it by."""
    for _ in range(_RESPELLINGS):
        assessed, noise = scorer.assess(outputs, precision)
        respelled = [_respelled(one, scorer) for one in assessed]
        if respelled == list(outputs):
            break
        outputs = respelled
    return assessed, noise


def trust_by_witness(assessed: Assessed, other: Assessed, tokenizer: Any) -> Assessed:
    """Trust guessed ids if the other side, guessed in the same way, fits the model throughout.

    That shows that the prompt, its template and the settings are the right ones.
    """
    output = assessed.output
    if output.own_prompt and output.own_tokens:
        return assessed
    if not output.own_prompt and (len(other.beyond) or not other.output.tokens):
        return assessed
    if output.own_tokens:
        return assessed.trusting(len(output.tokens))
    last = assessed.beyond[0] if len(assessed.beyond) else -1
    doubtful = (i for i in range(last + 1) if _is_ambiguous(assessed, i, tokenizer))
    return assessed.trusting(next(doubtful, last + 1))


def _respelled(assessed: Assessed, scorer: GreedyScorer) -> GreedyOutput:
    """The output, with its first unexplained token replaced by a best one that spells as well."""
    output = assessed.output
    if output.own_tokens or not len(assessed.beyond):
        return output
    index, tokenizer = assessed.beyond[0], scorer.model.tokenizer
    before = output.prompt + output.tokens[:index]
    rest = spell(tokenizer, output.tokens[index:], before)
    for token, piece in _rivals(assessed, index, tokenizer):
        piece = piece if index or rest[:1].isspace() else piece.lstrip()  # chat replies are trimmed
        if piece and PART_OF_A_CHARACTER not in piece and rest.startswith(piece):
            after = encode_after(tokenizer, [*before, token], rest[len(piece) :])
            tokens = [*output.tokens[:index], token, *after]
            limit = context_length(scorer.model.config)
            if not limit or len(output.prompt) + len(tokens) <= limit:
                return replace(output, tokens=tokens)
    return output


def _is_ambiguous(assessed: Assessed, index: int, tokenizer: Any) -> bool:
    """Whether an honest subject could have taken another token here and left the same text."""
    output = assessed.output
    rest = spell(tokenizer, output.tokens[index : index + _LONGEST_PIECE], _before(output, index))
    return any(
        token in tokenizer.all_special_ids
        or PART_OF_A_CHARACTER in piece
        or rest.startswith(piece if index else piece.lstrip())
        or piece.startswith(rest)
        for token, piece in _rivals(assessed, index, tokenizer)
    )


def _rivals(assessed: Assessed, index: int, tokenizer: Any) -> list[tuple[int, str]]:
    """The other tokens that an honest subject could have taken, and their text."""
    output, ranking = assessed.output, assessed.ranking
    logits = ranking.logits[index, :-1]
    near = ranking.ids[index, :-1][logits[0] - logits <= assessed.allowances[index]].tolist()
    before = _before(output, index)
    return [(t, spell(tokenizer, [t], before)) for t in near if t != output.tokens[index]]


def _before(output: GreedyOutput, index: int) -> list[int]:
    """The last few tokens before `index`, which are all that `spell` reads."""
    recent = output.tokens[max(index - CONTEXT_TOKENS, 0) : index]
    return output.prompt[-CONTEXT_TOKENS:] + recent
