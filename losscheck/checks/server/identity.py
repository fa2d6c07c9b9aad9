"""Confirming that a server holds this probe, before anything that it says is judged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from losscheck.errors import SubjectError, UsageError
from losscheck.models.loading import ModelCopies
from losscheck.models.scoring import score
from losscheck.probes import Probe
from losscheck.probes.families import FAMILIES
from losscheck.probes.tokens import LETTER_IDS
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.workload import Budget, Workload

_REQUESTS, _PROMPT = 48, 14
_ROUNDING = 0.1  # nats by which a token may lie below the best, and count as it
# The right model has nearly every token as its best, and another of the 16 letters one in 16. A
# server that samples where it should be greedy lies between, and is for the scenarios to fail.
_NEARLY_ALL, _CHANCE = 0.9, 0.15
_MARGIN = 4  # tokens more that another probe must explain; rounding costs the right one few or none


def confirm_probe(subject: ServerUnderTest, probe: Probe) -> None:
    """Only first tokens are asked for, alone: no speculation, cache or batch has touched those."""
    server = subject.server
    budget = Budget(_REQUESTS, _REQUESTS * _PROMPT)
    load = Workload(replace(subject, source=server), budget, "identity")
    requests = [load.request(_PROMPT, 1, temperature=0) for _ in range(_REQUESTS)]
    answered = load.send(requests, 1)
    if 2 * len(answered) < _REQUESTS:
        problem = next(
            each.generation.failure for each in load.exchanges if each.generation.failure
        )
        raise SubjectError(f"{server.name} does not answer short greedy requests: {problem}")
    # Another model has another tokenizer, so its ids may be out of range, and its text other words.
    pairs = [
        (each.request.prompt_token_ids or [], ids[:1])
        for each in answered
        if (ids := each.generation.token_ids) and ids[0] in LETTER_IDS
    ]
    hits = _best(subject.model, pairs)
    if hits >= _NEARLY_ALL * len(answered) and hits + _MARGIN > len(answered):
        return
    held = None
    if hits <= _CHANCE * len(answered):
        held = "another model"
    for name, model in _relatives(probe):
        if _best(model, pairs) >= max(_NEARLY_ALL * len(answered), hits + _MARGIN):
            held = name
    if held:
        held += f" ({server.client.redact(server.form.model)[:200]})" if server.form.model else ""
        raise UsageError(
            f"{server.name} holds {held}, not the target of the "
            f"{probe.family} probe in {probe.directory}: only {hits} of {len(answered)} greedy "
            "tokens are the probe's. Serve that target, or judge another model with "
            "`losscheck audit`"
        )


def _best(model: ModelCopies, pairs: Sequence[tuple[list[int], list[int]]]) -> int:
    """How many of the tokens are the model's best."""
    gaps = [
        chunk.logits[0].max() - chunk.logits[0, pairs[chunk.sequence][1][0]]
        for chunk in score(model.precise, pairs)
    ]
    return int((torch.tensor(gaps) <= _ROUNDING).sum())


def _relatives(probe: Probe) -> Iterator[tuple[str, ModelCopies]]:
    if draft := probe.copies().draft:
        yield "the probe's draft", draft
    for family in FAMILIES:
        if family != probe.family:
            yield f"a probe of the family {family}", replace(probe, family=family).copies()
