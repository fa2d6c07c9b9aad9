"""The cases of a long scenario: those that the subject declines, and those that it has answered."""

from collections.abc import Iterable, Sequence

from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.outputs import CheckedOutput


class Rounds:
    """A declined case is left out, and the others are judged. `first` is one round of them."""

    def __init__(self, decoder: Decoder, first: Sequence[DecoderCase]) -> None:
        self._decoder = decoder
        self._first = first
        self._asked = 0
        self._answered: list[DecoderCase] = []
        self._declined: Declined | None = None
        # A draft that equals the target is never rejected, so such cases alone show too little.
        self._rejects = any(case.draft != case.target for case in first)
        self.telling = False

    def outputs(self, case: DecoderCase) -> list[CheckedOutput]:
        """None for a declined case. Raises Declined if a whole round has shown too little."""
        self._asked += 1
        try:
            outputs = self._decoder.outputs(case)
        except Declined as declined:
            outputs, self._declined = [], declined
        else:
            self._answered.append(case)
            self.telling |= case.draft != case.target or not self._rejects
        if self._declined and self.telling:
            self._decoder.run.untested.append(f"on some inputs, {self._declined}")
            self._declined = None
        elif self._declined and self._asked >= len(self._first):
            raise self._declined
        return outputs

    def describe(self) -> str:
        """The inputs that were answered, as far as the subject is told of them."""
        cases, subject = self._answered, self._decoder.subject
        words = [
            "toy models" + " whose tokens 1 and 2 tie exactly" * cases[0].target.tied,
            f"V={_span(case.target.vocabulary for case in cases)}",
            f"prompts of {_span(len(prompt) for case in cases for prompt in case.prompts)} tokens",
            f"max_new_tokens={_span(case.max_new_tokens for case in cases)}",
        ]
        if "num_draft_tokens" in subject.names | subject.bound.keys():
            words.append(f"num_draft_tokens={_span(case.num_draft_tokens for case in cases)}")
        if any(len(case.prompts) > 1 for case in cases):
            words.append(f"batches of {_span(len(case.prompts) for case in cases)}")
        if names := dict.fromkeys(name for case in cases for name in case.settings.active()):
            words.append(f"with {', '.join(names)}")
        return ", ".join(words)


def _span(values: Iterable[int]) -> str:
    low, *rest = sorted(set(values))
    return f"{low:,} to {rest[-1]:,}" if rest else f"{low:,}"
