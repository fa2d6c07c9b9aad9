"""The decoding loop: draft, score every draft in one pass of the target, verify, repeat."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from losscheck.errors import UsageError
from losscheck.models.padding import padded_alike
from losscheck.reference import schedules, verifiers
from losscheck.reference.cache import CachedModel
from losscheck.reference.drafters import Draft, Drafter, ModelDrafter, no_drafts
from losscheck.reference.outputs import Output, Result, Round
from losscheck.reference.sampling import NO_TOKEN
from losscheck.reference.verifiers import chance
from losscheck.settings import Settings, probabilities, process_logits
from losscheck.transfers import ids_on


def room(output: Output, max_new_tokens: int) -> int:
    """The longest draft that the budget allows, given that the target adds a token of its own."""
    return max_new_tokens - len(output.tokens) - 1


def target_rows(
    logits: Tensor, outputs: Sequence[Output], drafts: Sequence[list[int]], settings: Settings
) -> Tensor:
    """p `[B,K+1,V]`, where row i sees the first i drafts. Greedy needs only the scores."""
    contexts = (
        (output.prompt, output.tokens + draft[:i])
        for output, draft in zip(outputs, drafts, strict=True)
        for i in range(logits.shape[1])
    )
    return (process_logits if settings.greedy else probabilities)(logits, settings, contexts)


def extend(output: Output, block: list[int], settings: Settings) -> None:
    """Add the tokens of `block` to the output, up to the first that stops it."""
    for token in block:
        output.tokens.append(token)
        if settings.ends(output.tokens):
            output.stopped = True
            return


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The steps of the loop, each of which can be replaced by itself."""

    schedule: schedules.Schedule = schedules.fixed
    room: Callable[[Output, int], int] = room
    drafter: Callable[[Any], Drafter] = ModelDrafter  # wraps the draft model given to `decode`
    cached: Callable[[Any], CachedModel] = CachedModel  # wraps the target
    target_rows: Callable[..., Tensor] = target_rows
    verify: Callable[..., Tensor] = verifiers.verify
    extend: Callable[[Output, list[int], Settings], None] = extend


STEPS = Steps()


@torch.inference_mode()
def generate(
    target: Any,
    prompts: Sequence[Sequence[int]],
    settings: Settings,
    max_new_tokens: int,
    *,
    drafter: Drafter | None = None,
    num_draft_tokens: int = 4,
    generator: Generator | None = None,
    steps: Steps = STEPS,
) -> Result:
    """Continue each prompt as `target` would. Without a drafter this is plain decoding."""
    model, drafter = steps.cached(target), drafter or no_drafts
    _require_counts(max_new_tokens=max_new_tokens, num_draft_tokens=num_draft_tokens)
    _pair(model, drafter)
    outputs = [
        Output(index, _checked(prompt, index, model, max_new_tokens))
        for index, prompt in enumerate(prompts)
    ]
    while active := [o for o in outputs if not o.stopped and len(o.tokens) < max_new_tokens]:
        wanted = [
            min(steps.schedule(output, num_draft_tokens), steps.room(output, max_new_tokens))
            for output in active
        ]
        draft = drafter(active, wanted, settings, generator)
        x, lengths = _padded(draft.tokens, model.device)
        logits = _score(model, active, draft.tokens, lengths)
        p = steps.target_rows(logits, active, draft.tokens, settings)
        blocks = steps.verify(x, p, draft.probs, lengths, generator, settings.greedy)

        logprobs = chance(logits.float().log_softmax(-1), blocks.clamp(min=0))
        overlaps = _overlaps(x, p, draft, settings)
        # All the work is queued before any is read, so that a GPU is waited for once.
        rows = (active, draft.tokens, blocks.tolist(), logprobs.tolist(), overlaps.tolist())
        for output, drafted, block, scores, chances in zip(*rows, strict=True):
            start = len(output.tokens)
            block = _emitted(block)
            steps.extend(output, block, settings)
            output.logprobs += scores[: len(output.tokens) - start]
            expected = math.fsum(chances[: min(len(block), len(drafted))])
            output.rounds.append(Round(len(drafted), len(block) - 1, expected))
    return Result(outputs)


def _padded(drafts: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The drafts as `[B,K]`, and their lengths if those differ."""
    lengths = [len(draft) for draft in drafts]
    longest = max(lengths)
    rows = [draft + [0] * (longest - len(draft)) for draft in drafts]
    return ids_on(device, rows), ids_on(device, lengths) if min(lengths) < longest else None


def _score(
    model: CachedModel,
    outputs: Sequence[Output],
    drafts: Sequence[list[int]],
    lengths: Tensor | None,
) -> Tensor:
    """The target's logits `[B,K+1,V]`: before each draft, and after the last."""
    longest = max(map(len, drafts))
    pairs = zip(outputs, drafts, strict=True)
    logits = model.logits({o.index: o.prompt + o.tokens + draft for o, draft in pairs}, longest + 1)
    if lengths is None:
        return logits
    # The rows end together, so the logits of a shorter draft start later.
    slots = torch.arange(longest + 1, device=logits.device) + (longest - lengths)[:, None]
    return logits[
        torch.arange(len(logits), device=logits.device)[:, None], slots.clamp(max=longest)
    ]


def _overlaps(x: Tensor, p: Tensor, draft: Draft, settings: Settings) -> Tensor:
    """sum min(p, q) at each draft: the chance that speculative sampling accepts there."""
    if x.shape[1] == 0:
        return x
    if settings.greedy:
        return p[:, :-1].argmax(-1) == x
    if draft.probs is None:
        return chance(p, x)
    return p[:, :-1].minimum(draft.probs).sum(-1)


def _emitted(block: list[int]) -> list[int]:
    """A verifier's row without its padding."""
    block = block[: block.index(NO_TOKEN)] if NO_TOKEN in block else block
    if not block:
        raise UsageError("the target gave NaN logits, or every token is masked")
    return block


def _checked(prompt: Sequence[int], index: int, model: CachedModel, budget: int) -> list[int]:
    try:
        tokens = list(map(operator.index, prompt))
    except TypeError as error:
        raise UsageError(f"prompt {index} must be a list of token ids: {error}") from error
    if not tokens:
        raise UsageError(f"prompt {index} is empty")
    if min(tokens) < 0 or max(tokens) >= model.vocabulary:
        raise UsageError(f"prompt {index} has an id outside the vocabulary of {model.vocabulary}")
    if len(tokens) + budget - 1 > model.context:  # the last new token is never read
        raise UsageError(
            f"prompt {index} has {len(tokens)} tokens: with {budget} new ones it is longer than "
            f"the model's context of {model.context}"
        )
    return tokens


def _require_counts(**counts: int) -> None:
    for name, value in counts.items():
        if not hasattr(value, "__index__") or value < 0:
            raise UsageError(f"{name} must be a whole number, 0 or more, not {value!r}")


def _pair(target: CachedModel, drafter: Drafter) -> None:
    if not isinstance(drafter, ModelDrafter):
        return
    draft = drafter.model
    if not padded_alike(draft.vocabulary, target.vocabulary):
        raise UsageError(
            f"the draft's vocabulary has {draft.vocabulary} tokens and the target's "
            f"{target.vocabulary}; they must be the same, but for padding"
        )
    drafter.vocabulary = target.vocabulary
    if draft.device != target.device:
        raise UsageError(f"the draft is on {draft.device} and the target on {target.device}")
