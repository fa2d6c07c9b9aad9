"""Giving the reference the LongRoPE factors that the subject used."""

from collections.abc import Iterable
from itertools import islice

import torch

from losscheck.judges.greedy.outputs import has_prompt, output_of
from losscheck.judges.results import Results
from losscheck.models.loading import ModelCopies
from losscheck.models.rotary import short_length, with_long_factors
from losscheck.models.scoring import Scored, score
from losscheck.subjects.source import Source
from losscheck.subjects.sources import is_served
from losscheck.transcript import Generation

# These take the long factors for every request once the context is longer than the short length.
_BY_CONTEXT = ("vllm", "llama.cpp")
_TRIAL_LINES = 32


def reference_for(
    source: Source, model: ModelCopies, results: Results, saved: Iterable[Generation] = ()
) -> ModelCopies:
    """The copies to judge `source` by. `saved` has its lines, if it is a file."""
    if source.capabilities.local or short_length(model.config) is None:
        return model
    engine = source.engine.name if is_served(source) and source.engine else None
    context = source.capabilities.context_length
    return fit_rotary_factors(model, results, engine=engine, context=context, saved=saved)


def fit_rotary_factors(
    model: ModelCopies,
    results: Results,
    *,
    engine: str | None = None,
    context: int | None = None,
    saved: Iterable[Generation] = (),
) -> ModelCopies:
    """A known engine's rule decides, or else the first `saved` lines."""
    length = short_length(model.config)
    if length is None:
        return model
    if engine in _BY_CONTEXT and context:
        long = context > length
        why = f"as {engine} does with a context of {context:,}"
        pinned = with_long_factors(model) if long else model
    elif trial := _trial(model, saved):
        pinned = with_long_factors(model)
        long = _log_likelihood(pinned, trial) > _log_likelihood(model, trial)
        why = "since that fits the first outputs better"
    else:
        message = (
            f"The model has LongRoPE, and is scored with its short factors up to {length:,} "
            "tokens, as transformers does. An engine that uses the long ones throughout can fail "
            "for that alone. Record its outputs and judge the file, which tries both."
        )
        results.add("distribution", "warning", message, scenario="LongRoPE")
        return model
    which = "long factors at every length" if long else f"short factors up to {length:,} tokens"
    results.notes.append(f"The model has LongRoPE, and is scored with its {which}, {why}.")
    return pinned if long else model


def _trial(model: ModelCopies, saved: Iterable[Generation]) -> list[Scored]:
    answered = ((n, each) for n, each in enumerate(saved) if not each.failure and has_prompt(each))
    outputs = (output_of(n, each, model, "the file") for n, each in answered)
    return [(each.prompt, each.tokens) for each in islice(outputs, _TRIAL_LINES)]


def _log_likelihood(model: ModelCopies, trial: list[Scored]) -> float:
    total = 0.0
    for chunk in score(model.precise, trial):
        tokens = trial[chunk.sequence][1][chunk.start : chunk.start + len(chunk.logits)]
        chosen = torch.tensor(tokens, device=chunk.logits.device)[:, None]
        total += float(chunk.logits.log_softmax(-1).gather(1, chosen).sum())
    return total
