"""Subjects that run here on a real model: the built-in decoders, and FILE.py:FUNCTION."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import tee
from typing import Any

import torch

from losscheck.errors import SubjectError, UsageError
from losscheck.generators import preserved_generators, seed_generators
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import ModelCopies, encode_prompt, quiet_transformers, require_fit
from losscheck.models.padding import padded_alike
from losscheck.models.precision import light_copy, without_tf32
from losscheck.models.real_views import view_of
from losscheck.settings import FILTERS, Settings
from losscheck.subjects import built_in, transformers_generate
from losscheck.subjects.decoder import (
    DRAFTS,
    INPUTS,
    STOPS,
    DecoderFunction,
    bind_decoder,
    capabilities_of,
)
from losscheck.subjects.facts import DraftTally, EngineFacts
from losscheck.subjects.function import load_function
from losscheck.subjects.source import Capabilities, Request, Source
from losscheck.subjects.tracebacks import describe_crash
from losscheck.transcript import Generation

BUILT_IN: dict[str, Callable[..., Any]] = {
    "plain": built_in.plain,
    "reference": built_in.speculative,
    "transformers-assisted": transformers_generate.assisted,
    "transformers-lookup": transformers_generate.prompt_lookup,
}

_SAMPLING = ("temperature", *FILTERS)
_BLURRED_LEADERS = 5


def is_local(spec: str) -> bool:
    return spec in BUILT_IN or spec.rpartition(":")[0].endswith(".py")


def open_local(
    spec: str | Callable[..., Any],
    pair: ModelCopies,
    *,
    draft: str | ModelCopies | None = None,
    dtype: str | torch.dtype = "float32",
    batch_size: int = 1,
    num_draft_tokens: int = 4,
) -> Source:
    """A built-in name, FILE.py:FUNCTION or a function.

    With no draft, a copy of the target with blurred logits drafts.
    """
    function = spec
    if isinstance(spec, str):
        with redirect_stdout(sys.stderr):
            function = BUILT_IN.get(spec) or load_function(spec)
    assert callable(function)
    if isinstance(draft, str):
        draft = ModelCopies(draft, pair.device, pair.loading.for_draft())
    if draft:
        _require_same_vocabulary(pair, draft)
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", "the function")
    return Local(name, function, pair, draft, resolve_dtype(dtype), batch_size, num_draft_tokens)


def open_model(model: Any, pair: ModelCopies) -> Source:
    """The model's own `generate`, as it stands, to be held against `pair`."""
    function = partial(transformers_generate.plain, model)
    return Local(f"{type(model).__name__}.generate", function, pair, None, model.dtype, 1, 0)


@dataclass
class Local:
    """A decoder function on its own copies of a real model, watched to see whether it drafts."""

    name: str
    function: Callable[..., Any]
    model: ModelCopies
    draft: ModelCopies | None
    dtype: torch.dtype
    batch_size: int
    num_draft_tokens: int
    tally: DraftTally = field(default_factory=DraftTally)  # shared with its copies at other dtypes

    def __post_init__(self) -> None:
        self.subject = bind_decoder(self.function)
        if self.subject.names.isdisjoint(INPUTS):
            raise UsageError(
                f"{self.name} is not a decoder: it names neither prompt nor prompts, nor requests"
            )
        self._draft_passes = self._target_reads = self._plain_reads = 0

    @property
    def capabilities(self) -> Capabilities:
        return replace(capabilities_of(self.subject), local=True)

    @property
    def drafts(self) -> bool:
        return not self.subject.names.isdisjoint(DRAFTS)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def vocabulary(self) -> int:
        return self.model.vocabulary

    def view(self, role: str, suffix: str) -> Any:
        return view_of(self._target if role == "target" else self._draft, suffix)

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        function = DecoderFunction(self.subject, self, self.num_draft_tokens, self._call)
        sent, to_send = tee(map(self._prepared, requests))
        generations = function.generate(to_send, concurrency=concurrency or self.batch_size)
        for generation, request in zip(generations, sent, strict=True):
            prompt, ids = request.prompt_token_ids or [], generation.token_ids or []
            if ids[: len(prompt)] == prompt and len(ids) == len(prompt) + request.max_new_tokens:
                raise SubjectError(f"{self.name} returned its prompt too; return only the new ids")
            yield self.tally.add(generation)

    def engine_facts(self) -> EngineFacts:
        return EngineFacts(acceptance_rate=self.tally.rate)

    def speculation_ran(self) -> bool | None:
        if self.drafts:
            return self._draft_passes > 0
        if self.function is transformers_generate.prompt_lookup:
            return self._target_reads > self._plain_reads
        return None

    def close(self) -> None:
        return None

    def _prepared(self, request: Request) -> Request:
        """The request with ids and a seed, and with what functools.partial has fixed."""
        settings, bound = request.settings, self.subject.bound
        optional = (*STOPS, *(_SAMPLING if settings.greedy else ()))
        for name in settings.active():
            if name not in (*optional, *self.subject.takes, *bound):
                raise UsageError(f"{self.name} has no argument {name}, which the run needs")
        ids = request.prompt_token_ids
        if ids is None:
            ids = encode_prompt(self.model.tokenizer, request.prompt or "")
        require_fit(self.model.config, ids, [0] * request.max_new_tokens, "a request")
        seed = int(torch.randint(2**31, (), device="cpu")) if request.seed is None else request.seed
        return replace(
            request,
            prompt_token_ids=ids,
            settings=Settings.from_mapping(
                {**settings.to_dict(), **bound, "order": settings.order}
            ),
            max_new_tokens=bound.get("max_new_tokens", request.max_new_tokens),
            seed=seed,
        )

    def _call(self, arguments: Mapping[str, Any], first: Request, _: Callable[[], str]) -> Any:
        self._plain_reads += len(first.prompt_token_ids or ()) - 1
        quiet = redirect_stdout(sys.stderr)
        try:
            with (
                preserved_generators(),
                torch.no_grad(),
                without_tf32(),
                quiet_transformers(),
                quiet,
            ):
                # Seeded for each call, so that a resumed run does not start the same stream again.
                seed_generators((first.seed or 0) % 2**64)
                return self.subject(arguments)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise SubjectError(describe_crash(self.name, error)) from error

    @cached_property
    def _target(self) -> Any:
        def count(module: Any, inputs: Any) -> None:
            if inputs:  # plain decoding reads the prompt, and then one token in each pass
                self._target_reads += inputs[0].shape[-1] - 1

        target = _without_defaults(self.model.runnable(self.dtype))
        target.get_input_embeddings().register_forward_pre_hook(count)
        return target

    @cached_property
    def _draft(self) -> Any:
        def count(module: Any, inputs: Any) -> None:
            self._draft_passes += 1

        draft = _without_defaults((self.draft or self.model).runnable(self.dtype))
        if self.draft is None:
            _blur(draft)
        for module in (draft, draft.get_input_embeddings()):
            module.register_forward_pre_hook(count)
        return draft


def _without_defaults(model: Any) -> Any:
    """A copy of `model` that has no EOS, penalty or sampling defaults of its own."""
    model = light_copy(model)
    model.generation_config = type(model.generation_config)()
    return model


def _blur(model: Any) -> None:
    """Make a copy of the target err now and then: most faults show only after a rejection."""
    head = model.get_output_embeddings()
    generator = torch.Generator().manual_seed(0)
    bias = torch.randn(len(head.weight), generator=generator, device="cpu").to(head.weight)

    def add_bias(module: Any, inputs: Any, logits: torch.Tensor) -> torch.Tensor:
        # Scaled to the spacing of the leaders, so that it reorders them in any model.
        top = logits.topk(min(_BLURRED_LEADERS, len(bias))).values
        return logits + bias * (top[..., :1] - top[..., -1:]) / _BLURRED_LEADERS

    head.register_forward_hook(add_bias)


def _require_same_vocabulary(target: ModelCopies, draft: ModelCopies) -> None:
    if not padded_alike(draft.vocabulary, target.vocabulary):
        raise UsageError(
            f"the draft {draft.name} has a vocabulary of {draft.vocabulary:,} tokens and the "
            f"target {target.name} one of {target.vocabulary:,}; they must be the same, but "
            "for padding"
        )
    ours, theirs = target.tokenizer, draft.tokenizer
    if ours is None or theirs is None:
        return
    special = {*ours.get_added_vocab(), *theirs.get_added_vocab()}
    if {piece for piece, _ in ours.get_vocab().items() ^ theirs.get_vocab().items()} - special:
        raise UsageError(
            f"the draft {draft.name} has another vocabulary than the target {target.name}: the "
            "same ids stand for different tokens"
        )
