"""Subjects that run here on a real model: the built-in decoders, and FILE.py:FUNCTION."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.resources import files
from typing import Any

import torch

from losscheck.errors import SubjectError, UsageError
from losscheck.generators import preserved_generators, seed_generators
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import (
    ModelCopies,
    encode_prompt,
    quiet_transformers,
    require_fit,
)
from losscheck.models.precision import light_copy, without_tf32
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.subjects import built_in, transformers_generate
from losscheck.subjects.function import bind, describe_exception, load_function
from losscheck.subjects.source import Request, Source
from losscheck.transcript import Generation

BUILT_IN: dict[str, Callable[..., Any]] = {
    "plain": built_in.plain,
    "reference": built_in.speculative,
    "transformers-assisted": transformers_generate.assisted,
    "transformers-lookup": transformers_generate.prompt_lookup,
}

_DRAFTS = ("draft", "draft_fn")
_KNOWN = (
    *("target", "target_fn", *_DRAFTS, "prompt", "prompts"),
    *("max_new_tokens", "num_draft_tokens", "seed", "device", *SETTING_NAMES),
)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_BLURRED_LEADERS = 5
_STOPS = ("eos_token_ids", "stop_sequences")


def default_prompts() -> list[str]:
    """A few model-written prompts, for a run that names none."""
    return files(__package__).joinpath("default_prompts.txt").read_text("utf-8").splitlines()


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
        draft = ModelCopies(draft, pair.device)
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
    name: str
    function: Callable[..., Any]
    model: ModelCopies
    draft: ModelCopies | None
    dtype: torch.dtype
    batch_size: int
    num_draft_tokens: int

    def __post_init__(self) -> None:
        self.subject = bind(self.function, _KNOWN)
        if self.subject.names.isdisjoint({"prompt", "prompts"}):
            raise UsageError(f"{self.name} is not a decoder: it names neither prompt nor prompts")
        self._draft_passes = self._target_reads = self._plain_reads = 0

    @property
    def batches(self) -> bool:
        return "prompts" in self.subject.names

    @property
    def drafts(self) -> bool:
        return not self.subject.names.isdisjoint(_DRAFTS)

    def generate(self, requests: Iterable[Request]) -> Iterator[Generation]:
        batch: list[Request] = []
        for request in map(self._with_ids, requests):
            if batch and not _may_share_a_batch(batch[0], request):
                yield from self._run(batch)
                batch = []
            batch.append(request)
            if len(batch) >= (self.batch_size if self.batches else 1):
                yield from self._run(batch)
                batch = []
        yield from self._run(batch) if batch else ()

    def speculation_ran(self) -> bool | None:
        if self.drafts:
            return self._draft_passes > 0
        if self.function is transformers_generate.prompt_lookup:
            return self._target_reads > self._plain_reads
        return None

    def _with_ids(self, request: Request) -> Request:
        ids = request.prompt_token_ids
        if ids is None:
            ids = encode_prompt(self.model.tokenizer, request.prompt or "")
        require_fit(self.model.config, ids, [0] * request.max_new_tokens, "a request")
        return replace(request, prompt_token_ids=ids)

    def _run(self, batch: Sequence[Request]) -> Iterator[Generation]:
        prompts = [request.prompt_token_ids or [] for request in batch]
        settings, budget = self._honoured(batch[0])
        arguments = self._models | settings.to_dict()
        arguments |= {
            "prompt": list(prompts[0]),
            "prompts": [list(prompt) for prompt in prompts],
            "max_new_tokens": budget,
            "num_draft_tokens": self.num_draft_tokens,
            "seed": self._seed(batch[0]),
            "device": self.model.device,
        }
        # Seeded for each request, so that a resumed run does not start the same stream again.
        with preserved_generators():
            seed_generators(arguments["seed"] % 2**64)
            results = self._call(arguments, prompts[0])
        if not self.batches:
            results = [results]
        if not hasattr(results, "__len__") or len(results) != len(batch):
            raise SubjectError(f"{self.name} must return one list of token ids for each prompt")
        for request, prompt, result in zip(batch, prompts, results, strict=True):
            generation = self._generation(result, request)
            ids = generation.token_ids or []
            if ids[: len(prompt)] == prompt and len(ids) == len(prompt) + budget:
                raise SubjectError(f"{self.name} returned its prompt too; return only the new ids")
            # A decoder that is not told where to stop is stopped here, and not blamed.
            taken = self.subject.names | self.subject.bound.keys()
            untold = {name: getattr(settings, name) for name in _STOPS if name not in taken}
            limit = None if "max_new_tokens" in taken else budget
            tokens = Settings(**untold).cut(generation.token_ids or [], limit)
            recorded = {"temperature": settings.temperature} | settings.active()
            yield generation.head(len(tokens)).model_copy(
                update={
                    "prompt_token_ids": prompt,
                    "prompt": request.prompt,
                    "settings": recorded | {"max_new_tokens": budget} | self._seeded(batch),
                }
            )

    def _honoured(self, request: Request) -> tuple[Settings, int]:
        """The request's settings and budget, with what functools.partial has fixed."""
        settings, bound = request.settings, self.subject.bound
        optional = (*_STOPS, *(_SAMPLING if settings.greedy else ()))
        for name in settings.active():
            if name not in (*optional, *self.subject.names, *bound):
                raise UsageError(f"{self.name} has no argument {name}, which the run needs")
        fixed = Settings.from_mapping(settings.to_dict() | dict(bound) | {"order": settings.order})
        return fixed, bound.get("max_new_tokens", request.max_new_tokens)

    def _seed(self, request: Request) -> int:
        return int(torch.randint(2**31, (), device="cpu")) if request.seed is None else request.seed

    def _seeded(self, batch: Sequence[Request]) -> dict[str, int]:
        """The seed to record: the rows of a batch share one stream, and are independent."""
        seed = batch[0].seed
        used = seed is not None and len(batch) == 1 and "seed" in self.subject.names
        return {"seed": seed} if used and seed is not None else {}

    def _call(self, arguments: dict[str, Any], prompt: list[int]) -> Any:
        self._plain_reads += len(prompt) - 1
        try:
            with torch.no_grad(), without_tf32(), quiet_transformers(), redirect_stdout(sys.stderr):
                return self.subject(arguments)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise SubjectError(f"{self.name} raised {describe_exception(error)}") from error

    def _generation(self, result: Any, request: Request) -> Generation:
        if isinstance(result, Generation):
            wanted = request.top_logprobs
            if wanted is None:
                return Generation(token_ids=result.token_ids, drafted=result.drafted)
            lists = [dict(list((top or {}).items())[:wanted]) for top in result.top_logprobs or ()]
            return result.model_copy(update={"top_logprobs": lists if wanted else None})
        if getattr(result, "ndim", 1) == 2 and len(result) == 1:
            result = result[0]
        try:
            tokens = [operator.index(token) for token in result]
        except TypeError as error:
            shown = repr(result)[:60]
            raise SubjectError(f"{self.name} must return the new token ids, not {shown}") from error
        if outside := [token for token in tokens if not 0 <= token < self.model.vocabulary]:
            raise SubjectError(f"{self.name} returned token id {outside[0]}, which does not exist")
        return Generation(token_ids=tokens)

    @cached_property
    def _models(self) -> dict[str, Any]:
        """The subject's own copies of the models, watched so that we know whether it drafts."""
        models: dict[str, Any] = {}
        if not self.subject.names.isdisjoint({"target", "target_fn"}):
            target = _without_defaults(self.model.at(self.dtype))
            target.get_input_embeddings().register_forward_pre_hook(self._watcher(draft=False))
            models |= {"target": target, "target_fn": partial(_all_logits, target)}
        if self.drafts:
            draft = _without_defaults((self.draft or self.model).at(self.dtype))
            if self.draft is None:
                _blur(draft)
            for module in (draft, draft.get_input_embeddings()):
                module.register_forward_pre_hook(self._watcher(draft=True))
            models |= {"draft": draft, "draft_fn": partial(_all_logits, draft)}
        return models

    def _watcher(self, *, draft: bool) -> Callable[..., None]:
        def count(module: Any, inputs: Any) -> None:
            if draft:
                self._draft_passes += 1
            elif inputs:  # plain decoding reads the prompt, and then one token in each pass
                self._target_reads += inputs[0].shape[-1] - 1

        return count


def _may_share_a_batch(first: Request, second: Request) -> bool:
    return (first.settings, first.max_new_tokens) == (second.settings, second.max_new_tokens)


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


def _all_logits(model: Any, ids: Sequence[int]) -> torch.Tensor:
    rows = torch.tensor([list(map(int, ids))], device=model.device)
    return model(input_ids=rows, use_cache=False).logits[0].float()


def _require_same_vocabulary(target: ModelCopies, draft: ModelCopies) -> None:
    if draft.vocabulary != target.vocabulary:
        raise UsageError(
            f"the draft {draft.name} has a vocabulary of {draft.vocabulary:,} tokens and the "
            f"target {target.name} one of {target.vocabulary:,}; they must be the same"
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
