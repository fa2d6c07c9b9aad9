"""The reference loop as a source: it also keeps the top logprobs that it chose by."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from losscheck import reference
from losscheck.reference.loop import target_rows
from losscheck.settings import Settings
from losscheck.subjects.dialects import MOST_ALTERNATIVES
from losscheck.transcript import Generation


def _decoder(*, speculates: bool) -> Callable[..., list[Generation]]:
    """A subject with the arguments of `reference.decode_batch`, less the draft if it is plain."""

    def decode(**given: Any) -> list[Generation]:
        lists: dict[tuple[int, int], dict[int, float]] = {}

        def keep_lists(logits: Tensor, outputs: Sequence[reference.Output], *rest: Any) -> Tensor:
            top = logits.float().log_softmax(-1).topk(min(MOST_ALTERNATIVES, logits.shape[-1]))
            ids, values = top.indices.tolist(), top.values.tolist()
            for row, output in enumerate(outputs):
                for offset in range(logits.shape[1]):  # a later round rewrites the rows rejected
                    listed = dict(zip(ids[row][offset], values[row][offset], strict=True))
                    lists[output.index, len(output.tokens) + offset] = listed
            return target_rows(logits, outputs, *rest)

        result = reference.generate(
            given["target"],
            given["prompts"],
            Settings.from_mapping(given),
            given["max_new_tokens"],
            drafter=reference.ModelDrafter(given["draft"]) if speculates else None,
            num_draft_tokens=given["num_draft_tokens"],
            generator=torch.Generator(given["device"]).manual_seed(given["seed"] % 2**64),
            steps=reference.Steps(target_rows=keep_lists),
        )
        return [
            Generation(
                token_ids=output.tokens,
                logprobs=list(output.logprobs),
                top_logprobs=[lists[output.index, i] for i in range(len(output.tokens))],
                drafted=sum(one.drafted for one in output.rounds) if speculates else None,
                accepted=sum(one.accepted for one in output.rounds) if speculates else None,
            )
            for output in result.outputs
        ]

    signature = inspect.signature(reference.decode_batch)
    unwanted = {"steps"} if speculates else {"steps", "draft"}
    named = [value for name, value in signature.parameters.items() if name not in unwanted]
    vars(decode)["__signature__"] = signature.replace(parameters=named)
    return decode


plain = _decoder(speculates=False)
speculative = _decoder(speculates=True)
