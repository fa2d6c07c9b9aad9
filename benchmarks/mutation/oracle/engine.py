"""Traffic for the engine, which is stepped in this thread so that every run batches alike.

Its output is its tokens, text, finish reasons, logprobs and ranks, but not its usage counts.
"""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle.cases import Case, as_table

Json = dict[str, Any]

LETTERS = list(b"abcdefghijklmnop")
_A, _B, _C = LETTERS[:3]
_EAGER = ord("~")  # in a prompt, it lets a probe end its output
_PAIRS = [chr(a) + chr(b) for a in LETTERS for b in LETTERS if (a + 3 * b) % 5 == 0]
_PATTERN = {"structured_outputs": {"regex": "[abcdefgh][cdefghij][ijklmnop][abop]"}}
_GREEDY = {
    "logprobs": {"logprobs": 3, "prompt_logprobs": 2},
    "no alternatives": {"logprobs": 0, "prompt_logprobs": 0},
    "bias": {"logit_bias": {_A: 1.5, _B: -2.0}},
    "repetition": {"repetition_penalty": 1.7},
    "repetition under 1": {"repetition_penalty": 0.7},
    "presence": {"presence_penalty": 1.2},
    "frequency": {"frequency_penalty": 0.9},
    "stop tokens": {"stop_token_ids": LETTERS[::2], "min_tokens": 2},
    "stop strings": {"stop": _PAIRS},
    "stop strings, late": {"stop": [chr(each) for each in LETTERS[::2]], "min_tokens": 2},
    "streamed": {"stream": True, "n": 2, "logprobs": 1, "stop": [*_PAIRS[:20], "abc"]},
    "streamed, no stops": {"stream": True, "prompt_logprobs": 1},
    "pattern": _PATTERN,
    "choice": {"structured_outputs": {"regex": "(abc|abde|pop|k|ghij)"}},
}
_SAMPLED = (
    *({}, {"temperature": 0.6}, {"top_k": 1}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}),
    {"presence_penalty": 2.0, "repetition_penalty": 1.5, "top_k": 4},
)


class Engine:
    def __init__(
        self,
        copy: Copy,
        probe: Path,
        *,
        drafts: bool = True,
        blocks: int = 300,
        context: int = 2400,
    ) -> None:
        def part(module: str) -> Any:
            return copy(f"reference.engine.{module}")

        draft = probe / "draft" if drafts else None
        model = part("model").Model(probe / "target", draft, "float32", blocks, context)
        pool, sampler = part("blocks").BlockPool(blocks), part("sampler").Sampler()
        self.api = part("api").Api(part("scheduler").Scheduler(model, pool, sampler), "probe")

    def answer(self, bodies: Sequence[Json]) -> list[Json]:
        """The choices of all the replies, each with its streamed parts joined."""
        api, scheduler = self.api, self.api.scheduler
        sent = [api.submit(api.parse(body)) for body in bodies]
        while scheduler.waiting or scheduler.running:
            scheduler.step()
        choices = []
        for body, sequences in zip(bodies, sent, strict=True):
            updates = _Delivered(sequences[0].updates)
            for sequence in sequences:
                sequence.updates = updates
            replies = api.chunks(sequences) if body.get("stream") else [api.whole(sequences)]
            parts = [choice for reply in replies for choice in reply["choices"]]
            indices = sorted({each["index"] for each in parts})
            choices += [_joined([p for p in parts if p["index"] == index]) for index in indices]
        return choices


class _Delivered:
    """To wait for an update that was never sent would be a hang, so it raises."""

    def __init__(self, queue: Any) -> None:
        self.get = queue.get_nowait


def _joined(parts: Sequence[Json]) -> Json:
    lists = [part["logprobs"] for part in parts if part.get("logprobs")]
    return {
        "tokens": [token for part in parts for token in part["token_ids"]],
        "text": "".join(part["text"] for part in parts),
        "reasons": [part["finish_reason"] for part in parts if part["finish_reason"]],
        "logprobs": [value for each in lists for value in each["token_logprobs"]],
        "best": [best for each in lists for best in each["top_logprobs"]],
        "prompt": [listed for part in parts for listed in part.get("prompt_logprobs", ())],
    }


def _numbers(value: Any) -> list[float]:
    if isinstance(value, dict):
        return _numbers(sorted(value.items()))
    if isinstance(value, list | tuple):
        return [len(value), *(number for item in value for number in _numbers(item))]
    return [len(value), *map(ord, value)] if isinstance(value, str) else [value or 0]


def cases(probe: Path) -> list[Case]:
    rng = random.Random(0)

    def text(length: int) -> list[int]:
        return rng.choices(LETTERS, k=length)

    def greedy(name: str, *waves: Sequence[list[int]], engine: Any = None, **body: Any) -> Case:
        body = {"max_tokens": 7, "temperature": 0} | body
        bodies = [[body | {"prompt": prompt} for prompt in wave] for wave in waves]
        return Case(f"greedy, {name}", partial(_greedy, probe, engine or {}, bodies))

    short, stem, other = [text(n) for n in (1, 2, 5, 7, 9, 12, 15, 17)], text(70), text(16)
    shared = [*(stem[:n] + text(3) for n in (15, 16, 31, 48)), stem[:32], stem[:33], stem]
    shared += [other + stem[16:], stem[:16] * 3, stem[16:]]
    crowd = [stem[: 16 * (n % 3)] + text(9 + 3 * n) for n in range(8)]
    small = {"blocks": 12, "context": 192}
    return [
        *(greedy(name, short, **body) for name, body in _GREEDY.items()),
        greedy("one token", short, max_tokens=1),
        greedy("eos", [[_EAGER, *each] for each in short], logit_bias={257: 2.0}),
        greedy("no draft", short, engine={"drafts": False}, logprobs=0),
        greedy("shared prefixes", [stem], shared, shared[:4], logprobs=0, max_tokens=4),
        greedy("cached prompt logprobs", [stem], [stem], prompt_logprobs=0, max_tokens=1),
        greedy("small cache", crowd, crowd[::-1], engine=small, logprobs=0, max_tokens=20),
        greedy("long", [text(2100), text(300)], logprobs=0, max_tokens=4),
        Case("conversation", partial(_conversation, probe, stem[:20])),
        Case("seeds", partial(_seeds, probe)),
        *(Case(f"sampled {s}", partial(_sampled, probe, 2, s), (16, 200, 800)) for s in _SAMPLED),
        Case("sampled, three drafts", partial(_sampled, probe, 5, {"top_k": 3}), (16, 200, 800)),
    ]


def _greedy(probe: Path, engine: Json, waves: list[list[Json]], copy: Copy, _: int) -> np.ndarray:
    served = Engine(copy, probe, **engine)
    return np.array(_numbers([served.answer(wave) for wave in waves]))


def _conversation(probe: Path, prompt: list[int], copy: Copy, _: int) -> np.ndarray:
    engine, choices = Engine(copy, probe), []
    for _ in range(3):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 13, "logprobs": 0}
        choices += engine.answer([body])
        prompt = [*prompt, *choices[-1]["tokens"], _C]
    return np.array(_numbers(choices))


def _seeds(probe: Path, copy: Copy, _: int) -> np.ndarray:
    """Which outputs repeat each other."""
    body = {"prompt": [_A], "max_tokens": 10, "temperature": 3.0, "n": 2}
    choices = Engine(copy, probe).answer([body | {"seed": s} for s in (0, 0, 1, None, None)])
    return np.array([choices.index(each) for each in choices])


def _sampled(probe: Path, budget: int, settings: Json, copy: Copy, rows: int) -> np.ndarray:
    body = {"prompt": [_A, _C, _B], "max_tokens": budget, "n": 8} | settings
    engine = Engine(copy, probe)
    choices = engine.answer([body | {"seed": seed} for seed in range(rows // 8)])
    tokens = as_table([each["tokens"] for each in choices], budget)
    return np.hstack([tokens, tokens[:, :-1] * 1000 + tokens[:, 1:]])
