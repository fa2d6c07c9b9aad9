"""A server, with the model that it should hold and what its traffic may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from losscheck.judges.rounding import Precision
from losscheck.models.loading import ModelCopies
from losscheck.settings import Settings
from losscheck.subjects.server import Server
from losscheck.subjects.source import Request, Source

# Those that OpenAI's API documents, and so any server that speaks it.
STANDARD = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")
_DRAFT_ROOM = 64  # tokens that a block of drafts may hold in the cache


@dataclass(frozen=True, kw_only=True)
class ServerUnderTest:
    server: Server
    source: Source  # what requests go through: the server, or a recorder around it
    model: ModelCopies
    draft: ModelCopies | None = None
    precision: Precision
    order: str = "auto"
    convention: str = "auto"
    seed: int = 0

    # What prompts are made of.
    material: Sequence[int]  # a prompt is random pieces of this
    start: Sequence[int] = ()  # such as a BOS
    eos_switch: Sequence[int] = ()  # in a prompt, these make the EOS likely
    as_text: bool = False  # prompts travel as text, whose ids may differ from those it was made of
    chat: bool = False

    # The limits of its traffic.
    context: int  # of a prompt and its output together
    context_is_its_limit: bool = True  # and not a cap of ours, below the server's
    most_at_once: int | None = None
    settings: frozenset[str] = frozenset()  # those that it applies
    listed: Sequence[int | None] = (None,)  # requests ask for these numbers of logprobs in turn

    def room_for(self, requests: Sequence[Request]) -> int:
        """How many of them may be in flight at once."""
        most = min(self.most_at_once or len(requests), len(requests))
        engine, stated = self.server.engine, self.server.capabilities
        if not (engine and engine.shares_context and stated.context_length):
            return most
        longest = max(len(each.prompt_token_ids or ()) + each.max_new_tokens for each in requests)
        fitting = max(stated.context_length // (longest + _DRAFT_ROOM), 1)
        return most if fitting >= (stated.slots or most) else min(most, fitting)

    def defaults_of(self, name: str) -> list[float]:
        """What a setting may come to when it is left out: the engine's default, or the model's."""
        engine = self.server.engine
        if engine is None and name not in STANDARD:
            return []
        own = (engine.defaults if engine else {}).get(name, getattr(Settings(), name))
        models = self.model.generation_defaults.get(name, own)
        first = models if engine and engine.reads_generation_config else own
        return list(dict.fromkeys((first, own, models)))


def limits_of(server: Server, model_context: int | None, cap: int | None) -> dict[str, Any]:
    """The context that traffic may fill: the server's, if it states one, and at most `cap`."""
    limit = min(filter(None, (server.capabilities.context_length, model_context)), default=None)
    context = min(filter(None, (limit, cap)))
    return {"context": context, "context_is_its_limit": context == limit}
