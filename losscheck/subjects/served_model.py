"""What a local copy of a server's model adds to a request, and to its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from losscheck.engines import ENGINES
from losscheck.settings import Settings
from losscheck.subjects.dialects import Form, setting_fields
from losscheck.subjects.source import Request
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation


@dataclass(frozen=True)
class ServedModel:
    """Without a local copy, there is no tokenizer, and no EOS is known."""

    tokenizer: Any
    eos_token_ids: Sequence[int]

    def as_sent(self, request: Request, form: Form, chat: bool) -> Request:
        """With text for a server that takes no ids, and without an EOS that goes without saying."""
        ids, settings = request.prompt_token_ids, request.settings
        needs_text = not request.prompt or (chat and not form.templated)
        if not form.takes_ids and self.tokenizer and ids and needs_text:
            request = replace(request, prompt=self._text_of(ids))
        if self._goes_without_saying(settings, form):
            request = replace(request, settings=replace(settings, eos_token_ids=()))
        return request

    def stated(self, request: Request, form: Form, index: int = 0) -> dict[str, Any]:
        """The settings that output `index` of the request is held to."""
        settings, eos = request.settings, request.settings.eos_token_ids
        if not self.eos_token_ids and self._goes_without_saying(settings, form):
            eos = ()
        if eos or settings.min_new_tokens:  # a server adds them to the model's own
            eos = list(dict.fromkeys([*eos, *self.eos_token_ids]))
        values = replace(settings, eos_token_ids=eos).stated()
        if settings.order == Settings.order:
            del values["order"]
            values |= {"order": form.dialect} if form.dialect in ENGINES else {}
        values["max_new_tokens"] = request.max_new_tokens
        if request.seed is not None and "seed" not in form.refused:
            values["seed"] = request.seed + index  # as vLLM and llama.cpp count
        return values | ({"stop": list(request.stop)} if request.stop else {})

    def completed(self, parsed: Generation, request: Request, form: Form, index: int) -> Generation:
        """The reply's generation, with its settings and its ids."""
        known: dict[str, Any] = {"settings": self.stated(request, form, index)}
        if request.cancel:
            known["finish_reason"] = "cancelled"
        generation = with_ids(parsed.model_copy(update=known), self.tokenizer)
        hidden = self._hidden_eos(parsed, generation, request, form)
        return generation if hidden is None else generation.plus(hidden)

    def _hidden_eos(
        self, parsed: Generation, generation: Generation, request: Request, form: Form
    ) -> int | None:
        """An EOS that was surely drawn and left out. Without it, EOS would seem never to come."""
        ids, engine = generation.token_ids or [], ENGINES.get(form.dialect)
        early = generation.finish_reason == "stop" and len(ids) < request.max_new_tokens
        if request.settings.greedy or request.stop or not (early and generation.output_is_exact):
            return None
        spelled_all = parsed.token_texts is not None and engine and engine.lists_eos
        if parsed.token_ids is not None or spelled_all:
            return None
        ends = {*self.eos_token_ids, *request.settings.eos_token_ids}
        ends |= {
            self._ids[end] for end in (engine.end_spellings if engine else ()) if end in self._ids
        }
        silent = {*ends, *(self.tokenizer.all_special_ids if self.tokenizer else ())}
        return ends.pop() if len(ends) == 1 and silent.isdisjoint(ids[-1:]) else None

    def _goes_without_saying(self, settings: Settings, form: Form) -> bool:
        """Whether the server takes no stop tokens, and those asked for may be its model's own."""
        own = not self.eos_token_ids or {*settings.eos_token_ids} <= {*self.eos_token_ids}
        return own and "eos_token_ids" not in setting_fields(form)

    def _text_of(self, ids: list[int]) -> str:
        """A server adds a BOS to text as the tokenizer does, so it must not be spelled as well."""
        if ids[0] == self.tokenizer.bos_token_id:
            rest = self.tokenizer.decode(ids[1:])
            if self.tokenizer.encode(rest) == ids:
                return rest
        return self.tokenizer.decode(ids)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self.tokenizer.get_added_vocab() if self.tokenizer else {}
