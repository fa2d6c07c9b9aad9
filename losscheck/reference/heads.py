"""Speculation with a head on the target's hidden state, as in EAGLE and MTP."""

from collections.abc import Sequence
from typing import Any

import torch

from losscheck.models import compat
from losscheck.reference.loop import STEPS, Steps
from losscheck.reference.sampling import NO_TOKEN, best, draw
from losscheck.settings import Settings, probabilities, process_logits
from losscheck.transfers import ids_on


@torch.inference_mode()
def decode_head(
    target: Any,
    draft_head: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    num_draft_tokens: int = 4,
    *,
    temperature: float = 1.0,
    steps: Steps = STEPS,
) -> list[int]:
    """It crops the target's cache, so it is not for a model with recurrent layers."""
    settings, cache = Settings(temperature=temperature), compat.new_cache(target)
    rows = process_logits if settings.greedy else probabilities
    ids, end, held, hidden = list(prompt), len(prompt) + max_new_tokens, 0, None
    while len(ids) < end:
        drafts: list[int] = []
        q = []
        # The first pass has no hidden state to draft from.
        for _ in range(min(num_draft_tokens, end - len(ids) - 1) if held else 0):
            logits, hidden = draft_head(hidden, (drafts or ids)[-1])
            q.append(rows(logits[None], settings))
            drafts.append(int(best(q[-1]) if settings.greedy else draw(q[-1])))
        fresh = ids_on(target.device, [ids[held:] + drafts])
        output = target(fresh, output_hidden_states=True, **{compat.cache_keyword(): cache})
        first = len(ids) - held - 1  # the row that follows the last token of `ids`
        p = rows(output.logits[:, first:], settings)
        soft = torch.stack(q, 1) if q and not settings.greedy else None
        block = steps.verify(fresh[:, first + 1 :], p, soft, None, None, settings.greedy)
        new = [token for token in block[0].tolist() if token != NO_TOKEN]
        hidden = output.hidden_states[-1][0, first + len(new) - 1]  # it produced the last of them
        cache = compat.crop_cache(output[compat.cache_keyword()], len(drafts) + 1 - len(new))
        ids += new
        held = len(ids) - 1
    return ids[len(prompt) :]
