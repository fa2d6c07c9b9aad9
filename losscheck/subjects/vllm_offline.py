"""vLLM's offline `LLM` as a source of generations."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from losscheck.engines import VLLM
from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.facts import EngineFacts, acceptance_rate
from losscheck.subjects.source import Capabilities, Request
from losscheck.subjects.tracebacks import describe_crash
from losscheck.subjects.vllm_kernels import vllm_module
from losscheck.transcript import Generation

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class OfflineVllm:
    """Wraps a `vllm.LLM`. Build that with `disable_log_stats=False`, so that it counts drafts."""

    llm: Any
    name: str = "vLLM"
    batch_size: int = 64

    @property
    def capabilities(self) -> Capabilities:
        settings = Capabilities().settings - {"stop_sequences"}
        return Capabilities(settings=settings, batches=True, mixed_batches=True)

    def close(self) -> None:
        return None

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        waiting = iter(requests)
        while batch := list(islice(waiting, concurrency or self.batch_size)):
            prompts = [
                {"prompt_token_ids": each.prompt_token_ids}
                if each.prompt_token_ids
                else each.prompt
                for each in batch
            ]
            parameters = [sampling_parameters(each) for each in batch]
            try:
                outputs = self.llm.generate(prompts, parameters, use_tqdm=False)
            except Exception as error:
                raise SubjectError(describe_crash(self.name, error)) from error
            yield from (_generation(*pair) for pair in zip(batch, outputs, strict=True))

    def speculation_ran(self) -> bool | None:
        drafted = self._total("draft")
        return None if drafted is None else drafted > 0

    def engine_facts(self) -> EngineFacts:
        rate = acceptance_rate(self._total("draft"), self._total("accepted"))
        return EngineFacts(VLLM.name, getattr(sys.modules.get("vllm"), "__version__", None), rate)

    def _total(self, kind: str) -> int | None:
        try:
            metrics = self.llm.get_metrics()
        except AssertionError:  # statistics are off
            return None
        values = [m.value for m in metrics if m.name == f"vllm:spec_decode_num_{kind}_tokens"]
        return sum(values) if values else None


def sampling_parameters(request: Request) -> Any:
    """Every setting is spelled out, and only the stated tokens end an output."""
    settings = request.settings
    if settings.stop_sequences:
        raise UsageError("vLLM stops at strings and single tokens, not at sequences of ids")
    return vllm_module("sampling_params").SamplingParams(
        **{name: getattr(settings, name) for name in (*_SAME_NAMES, *_PENALTIES)},
        logit_bias=dict(settings.logit_bias) or None,
        min_tokens=settings.min_new_tokens,
        max_tokens=request.max_new_tokens,
        stop_token_ids=list(settings.eos_token_ids),
        ignore_eos=True,
        stop=list(request.stop),
        seed=request.seed,
        logprobs=request.top_logprobs,
        prompt_logprobs=0 if request.prompt_logprobs else None,
    )


def _generation(request: Request, output: Any) -> Generation:
    completion = output.outputs[0]
    prompt, tokens = list(output.prompt_token_ids), list(completion.token_ids)
    extras = {"seed": request.seed, "stop": list(request.stop) or None}
    settings = request.settings.active() | {k: v for k, v in extras.items() if v is not None}
    settings |= {
        "temperature": request.settings.temperature,
        "max_new_tokens": request.max_new_tokens,
    }
    fields: dict[str, Any] = {}
    if entries := completion.logprobs:
        fields["logprobs"] = _own(entries, tokens, "logprob")
        fields["ranks"] = _own(entries, tokens, "rank")
        if request.top_logprobs:
            fields["top_logprobs"] = [
                {token: each.logprob for token, each in entry.items()} for entry in entries
            ]
    if entries := output.prompt_logprobs:
        fields["prompt_logprobs"] = _own(entries, prompt, "logprob")
        fields["prompt_ranks"] = _own(entries, prompt, "rank")
    return Generation(
        prompt_token_ids=prompt,
        token_ids=tokens,
        prompt=request.prompt,
        text=completion.text,
        settings=settings,
        finish_reason=completion.finish_reason,
        **fields,
    )


def _own(entries: Sequence[Any], tokens: Sequence[int], name: str) -> list[Any]:
    """Each token's own value. A count that differs is kept, for the checks to find."""
    padded = [*tokens, *[None] * (len(entries) - len(tokens))]
    return [
        getattr(entry[token], name) if entry and token in entry else None
        for entry, token in zip(entries, padded, strict=False)
    ]
