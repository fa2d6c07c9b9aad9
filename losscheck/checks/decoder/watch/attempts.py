"""Calling the subject with its target watched."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from losscheck.checks.decoder.calling import Decoder, DecoderCase, judge_ending
from losscheck.checks.decoder.target import in_order, logit_error
from losscheck.checks.decoder.watch.blocks import Block, blocks_of
from losscheck.checks.decoder.watch.passes import Pass
from losscheck.checks.harness.distribution import Rows, next_token_distribution
from losscheck.checks.harness.outputs import CheckedOutput
from losscheck.checks.harness.run import RunOptions
from losscheck.models.toy import Array, exact_logits
from losscheck.settings import contexts_along, distinct_orders


@dataclass(frozen=True, eq=False)
class Attempt:
    """One output, with every pass of the target during the call that gave it."""

    case: DecoderCase  # with this output's prompt alone
    emitted: tuple[int, ...]  # with any tokens past where it should have ended
    output: CheckedOutput
    passes: tuple[Pass, ...]
    options: RunOptions
    logprobs: tuple[float | None, ...] | None = None  # if it gave one for each token of the output

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.case.prompt

    @property
    def dtype(self) -> torch.dtype:
        return self.options.precision

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.passes, self.prompt, self.emitted)

    @functools.cached_property
    def logits(self) -> Array:
        """The right ones for each token of the output."""
        text = [*self.prompt, *self.output.tokens[:-1]]
        return exact_logits(self.case.target, [text])[0, len(self.prompt) - 1 :]

    @functools.cached_property
    def rows(self) -> Rows:
        """The distribution of each token, in the order of settings that fits best."""
        case, tokens = self.case, self.output.tokens
        settings = [
            in_order(case.settings, order)
            for order in distinct_orders(case.settings, self.options.orders)
        ]
        error = logit_error(case.target, self.dtype)
        contexts = list(contexts_along(self.prompt, tokens))
        every = (next_token_distribution(self.logits, each, contexts, error) for each in settings)

        def fit(rows: Rows) -> tuple[int, float]:
            """Tokens after the first wrong one would favour the order that rules out least."""
            chosen = np.arange(len(tokens)), list(tokens)
            right = rows.possible[chosen].cumprod().astype(bool)
            return right.sum(), np.log(rows.p[chosen][right] + 1e-300).sum()

        return max(every, key=fit)

    @functools.cached_property
    def impossible(self) -> list[int]:
        """The indices of the tokens that the target rules out."""
        if not (tokens := self.output.tokens):
            return []
        return np.flatnonzero(~self.rows.possible[np.arange(len(tokens)), tokens]).tolist()


def attempts(decoder: Decoder, case: DecoderCase) -> list[Attempt]:
    """One for each prompt. The decoder must have been given a list for its passes."""
    assert decoder.passes is not None
    decoder.passes.clear()
    lines, options = [line for _, line in decoder.generate([case])], decoder.run.options
    passes, own_stops = tuple(decoder.passes), options.baseline is not None
    made = []
    for one, line in zip(rows_of(case), lines, strict=True):
        ids, values = line.token_ids or [], line.logprobs or []
        output = judge_ending(one, one.prompt, ids, own_stops)
        logprobs = tuple(values[: len(output.tokens)]) if len(values) == len(ids) else None
        made.append(Attempt(one, tuple(ids), output, passes, options, logprobs))
    return made


def rows_of(case: DecoderCase) -> list[DecoderCase]:
    return [replace(case, prompts=(prompt,)) for prompt in case.prompts]
