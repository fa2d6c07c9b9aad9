"""What a batch's tensors add to saved outputs: padding, and the prompt in front of the output.

One line cannot show these, since a model may repeat its prompt or an EOS. A whole file can.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from losscheck.models.loading import ModelCopies
from losscheck.transcript import Generation

# No model starts every output with its prompt by chance, once the prompts have this many
# different tokens between them.
_LEAST_ECHOED = 8
_LONG_RUN = 4  # of one special token at a prompt's start, which no template writes


@dataclass(frozen=True)
class Padding:
    echoes: bool = False  # each output starts with its prompt
    left: dict[int, int] = field(default_factory=dict)  # a pad, and how many belong to the prompt
    right: int | None = None  # the pad that follows an EOS
    eos: tuple[int, ...] = ()  # the model's

    def removed(self, line: Generation) -> Generation:
        if not _may_be_padded(line):
            return line
        if self.echoes:
            line = _without_prompt(line)
        prompt = line.prompt_token_ids or []
        if prompt and prompt[0] in self.left and (run := _run(prompt)) < len(prompt):
            line = line.without_start(prompt=run - self.left[prompt[0]])
        if self.right is not None and (tail := _tail(line, self.eos)):
            kept = line.head(len(line.token_ids or ()) - len(tail))
            line = kept.model_copy(update={"text": line.text})
        return line

    def describe(self) -> list[str]:
        return [
            *["the prompt at the start of each output"] * self.echoes,
            *(f"left padding (id {pad})" for pad in self.left),
            *[f"padding after the EOS (id {self.right})"] * (self.right is not None),
        ]


def find_padding(read: Callable[[], Iterable[Generation]], model: ModelCopies | None) -> Padding:
    def lines(padding: Padding) -> Iterator[Generation]:
        return map(padding.removed, filter(_may_be_padded, read()))

    echoes = _all_echo(lines(Padding()))
    eos = model.eos_token_ids if model else ()
    named = model.generation_defaults if model else {}
    left, right = _LeftPads(named.get("bos_token_id")), _RightPad(eos)
    for line in lines(Padding(echoes)):
        stated = line.settings
        pads = [0, *eos, *stated.get("eos_token_ids", ())]
        pads += [each.get("pad_token_id") for each in (named, stated)]
        usual = {pad for pad in pads if isinstance(pad, int)}
        left.add(line.prompt_token_ids or [], usual)
        right.add(line, usual)
    return Padding(echoes, left.found(), right.found(), eos)


def _may_be_padded(line: Generation) -> bool:
    """A server's reply and a recording never are."""
    served = line.request_key or line.prompt_token_count or line.defaults_of or line.token_texts
    return not (served or line.failure)


def _all_echo(lines: Iterable[Generation]) -> bool:
    evidence = 0
    for line in lines:
        if line.token_ids is None:
            prompt, output = line.prompt or "", line.text or ""
            if not (prompt and output.startswith(prompt)):
                return False
            evidence += len(set(prompt.split()))
            continue
        ids, tokens = line.prompt_token_ids, line.token_ids
        budget = line.settings.get("max_new_tokens")
        if not ids or tokens[: len(ids)] != ids:
            return False
        if budget is not None and len(tokens) == len(ids) + budget:
            evidence += _LEAST_ECHOED
        elif len(tokens) != budget:
            evidence += len(set(ids))
    return evidence >= _LEAST_ECHOED


def _without_prompt(line: Generation) -> Generation:
    text = line.text and line.text.removeprefix(line.prompt or "")
    count = len(line.prompt_token_ids or ()) if line.token_ids else 0
    return line.without_start(output=count).model_copy(update={"text": text})


def _run(ids: list[int]) -> int:
    return sum(1 for _ in takewhile(ids[0].__eq__, ids))


def _tail(line: Generation, eos: tuple[int, ...]) -> list[int]:
    """The tokens after the first EOS."""
    if line.settings.get("ignore_eos") or line.masked:
        return []
    ids, ends = line.token_ids or [], line.settings.get("eos_token_ids") or eos
    return ids[next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids)) :]


class _LeftPads:
    """Finds the special tokens that fill prompts up to one length."""

    def __init__(self, bos: object) -> None:
        self.bos, self.lines = bos, 0
        self.runs: dict[int, list[int]] = defaultdict(list)
        self.inside: set[int] = set()

    def add(self, prompt: list[int], pads: set[int]) -> None:
        self.lines += 1
        run = _run(prompt) if prompt and prompt[0] in pads else 0
        if 0 < run < len(prompt):
            self.runs[prompt[0]].append(run)
        self.inside |= pads.intersection(prompt[run:])

    def found(self) -> dict[int, int]:
        pads = {}
        for pad, runs in self.runs.items():
            least = min(runs) if len(runs) == self.lines else 0
            only_leads = pad not in self.inside and least < max(runs) and sum(runs) > 2
            if max(runs) >= _LONG_RUN or (only_leads and (max(runs) > 1 or pad != self.bos)):
                pads[pad] = min(least, 1) if pad == self.bos else 0
        return pads


class _RightPad:
    """Finds the one token that follows every EOS, in outputs as long as their batch's."""

    def __init__(self, eos: tuple[int, ...]) -> None:
        self.eos = eos
        self.seen: set[int] = set()
        self.count = self.lines = 0
        self.usual = self.ragged = False
        self.length = -1
        self.unmatched = False  # the last line has a tail, and is not as long as the one before

    def add(self, line: Generation, pads: set[int]) -> None:
        tail, length = _tail(line, self.eos), len(line.token_ids or ())
        self.ragged |= self.unmatched and length != self.length
        fills = length in (self.length, line.settings.get("max_new_tokens"))
        self.unmatched, self.length = bool(tail) and not fills, length
        self.lines += 1
        self.count += len(tail)
        if len(self.seen) < 2:
            self.seen.update(tail)
        self.usual |= not pads.isdisjoint(tail)

    def found(self) -> int | None:
        ragged = self.ragged or (self.unmatched and (self.lines > 1 or self.count < _LONG_RUN))
        # A decoder that runs past its EOS may well repeat one ordinary token.
        if ragged or len(self.seen) != 1 or not self.usual:
            return None
        return min(self.seen)
