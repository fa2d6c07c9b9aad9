"""A second source, with speculation off, as the reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from losscheck.auditing.options import AuditOptions
from losscheck.judges.greedy.reported import compare_reported
from losscheck.judges.logprobs.paths import compare_logprobs
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.settings import Settings
from losscheck.subjects.dialects import MOST_ALTERNATIVES
from losscheck.subjects.http import Failed, Refused
from losscheck.subjects.server import Server
from losscheck.subjects.source import ALTERNATIVES, Request, Source
from losscheck.subjects.sources import is_served
from losscheck.subjects.stand_in_ids import FIRST_STAND_IN
from losscheck.transcript import Generation

_CONTROLS, _CONTROL_TOKENS = 2, 24
_MOST_COMPARED = 64  # greedy outputs that a live baseline is asked for again


@dataclass
class Reference:
    """Asks a second server for its top logprobs along the tokens that the first one drew."""

    server: Server
    tolerance: float | None = None  # None leaves the allowance to the judge
    echoes: bool = True  # whether it scores a whole prompt in one request

    def score(self, line: Generation) -> Generation:
        prompt, tokens = line.prompt_token_ids, line.token_ids or []
        if not (prompt and tokens and _has_real_ids(line) and line.settings.get("temperature")):
            return Generation(token_ids=tokens)
        lists = self._in_one_pass(prompt, tokens) if self.echoes else None
        if lists is None:
            self.echoes = False
            lists = [self._after([*prompt, *tokens[:end]]) for end in range(len(tokens))]
        return Generation(prompt_token_ids=prompt, token_ids=tokens, top_logprobs=lists)

    def _in_one_pass(self, prompt: list[int], tokens: list[int]) -> list | None:
        try:
            reply = self.server.ask(replace(_one_token(prompt + tokens), prompt_logprobs=True))
        except (Refused, Failed):
            return None
        lists = reply.prompt_top_logprobs or []
        return lists[len(prompt) :] if len(lists) == len(prompt) + len(tokens) else None

    def _after(self, context: list[int]) -> dict[int, float] | None:
        try:  # with its prompt cache, each of these costs the server one step
            reply = self.server.ask(_one_token(context), omit=["cache_prompt"])
        except Failed:
            return None
        named_by_id = reply.top_logprobs and reply.top_logprobs_by_text is None
        return reply.top_logprobs[0] if reply.top_logprobs and named_by_id else None


def _one_token(context: list[int]) -> Request:
    """Greedy, because some engines report sampled logprobs after the temperature."""
    return Request(context, Settings(temperature=0), 1, top_logprobs=MOST_ALTERNATIVES)


def _has_real_ids(line: Generation) -> bool:
    spelled = line.top_logprobs_by_text or max(line.token_ids or [0]) >= FIRST_STAND_IN
    return line.output_is_exact and not spelled


def open_reference(
    baseline: Source, sample: Generation, options: AuditOptions, results: Results
) -> Reference | None:
    """The baseline as a reference, once its own tokens have shown how noisy it is."""
    usable = sample.prompt_token_ids and _has_real_ids(sample)
    if is_served(baseline) and usable:
        reference = Reference(baseline)
        first = _one_token(sample.prompt_token_ids or [])
        asked = replace(first, settings=Settings(), max_new_tokens=_CONTROL_TOKENS)
        drawn = baseline.generate(replace(asked, seed=seed) for seed in range(_CONTROLS))
        own = [each for each in drawn if not each.failure and baseline.form.takes_ids]
        control = compare_logprobs(own, map(reference.score, own), tolerance=options.path_tolerance)
        if isinstance(noise := control.details.get("largest"), float):
            sides = "Against itself" if baseline.speculation_ran() else "Plain against plain"
            results.notes.append(
                f"Sampled tokens are judged by the top logprobs of {baseline.name}. {sides}, "
                f"those move by up to {noise:.2g} nats ({control.details['positions']} "
                "positions, decoded and then read back)."
            )
            noisier = noise > options.path_tolerance  # than the judge allows for by itself
            return replace(reference, tolerance=noise if noisier else None)
    results.untested.append(
        "sampled tokens against the baseline: that needs a running baseline, and token ids from "
        "both sides. They are judged by their own top logprobs."
    )
    return None


def compare_greedy(
    baseline: Source, lines: Iterable[Generation], options: AuditOptions, results: Results
) -> None:
    """Hold greedy outputs and their logprobs against the baseline's for the same prompts."""
    pairs = _paired(baseline, list(lines))
    if not pairs:
        results.untested.append("speculation on against off: the two share no greedy prompt")
        return
    theirs, ours = zip(*pairs, strict=True)
    finding = compare_logprobs(
        theirs,
        ours,
        tolerance=options.path_tolerance,
        scenario="against the baseline",
        alpha=options.share("baseline"),
        router=options.router,
    )
    results.findings += [finding] if finding.details else []
    if not options.target:
        precision = Precision.of(options.dtype, options.logit_tolerance)
        judgement = compare_reported(pairs, precision)
        results.findings += [each for each in judgement.findings if each.check == "greedy"]
        results.divergences += judgement.divergences
        results.notes += judgement.notes


def _paired(baseline: Source, lines: Sequence[Generation]) -> list[tuple[Generation, Generation]]:
    lines = [line for line in lines if line.prompt_token_ids or _text_of(line)]
    lines = lines if baseline.capabilities.saved else lines[:_MOST_COMPARED]
    pairs = zip(baseline.generate(map(_request_for, lines)), lines, strict=True)
    return [pair for pair in pairs if not pair[0].failure]


def _request_for(line: Generation) -> Request:
    budget = line.settings.get("max_new_tokens") or len(line.token_ids or [0])
    settings = Settings.from_mapping(line.settings)
    stop = tuple(line.settings.get("stop", ()))
    text = _text_of(line)
    return Request(
        line.prompt_token_ids, settings, budget, text, top_logprobs=ALTERNATIVES, stop=stop
    )


def _text_of(line: Generation) -> str | None:
    """The prompt, or the only message of a chat."""
    return line.only_message or line.prompt
