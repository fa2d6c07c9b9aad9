"""A server as a source of generations."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from threading import Condition
from typing import Any

from losscheck.engines import ENGINES, LLAMA_CPP, Engine
from losscheck.errors import SubjectError, UsageError
from losscheck.models.loading import ModelCopies
from losscheck.settings import Settings
from losscheck.subjects import dialects, streams
from losscheck.subjects.dialects import Body, Form, NoSuchField
from losscheck.subjects.facts import DraftTally, EngineFacts, acceptance_rate
from losscheck.subjects.http import Client, Failed, Refused
from losscheck.subjects.in_flight import InFlight
from losscheck.subjects.recognition import dig, identify, with_details
from losscheck.subjects.refusals import BAD_REQUEST, CONTEXT_LENGTH, accepted_form, refused_field
from losscheck.subjects.replies import error_in, is_reply, parse_reply
from losscheck.subjects.served_model import ServedModel
from losscheck.subjects.source import Capabilities, Counts, Request
from losscheck.subjects.speculation import Watch, read_counters
from losscheck.subjects.traffic import in_order
from losscheck.transcript import Generation
from losscheck.transcript.records import describe_problem

_MOST_FAILURES_IN_A_ROW = 5  # beyond this the server is down, not tripping on some outputs
_LEAST_LIMIT = 64  # tokens; no server's context is smaller


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model: str | None = None  # the server's name for it; needed where it lists several
    key_variable: str | None = None
    concurrency: int = 4
    timeout: float = 120.0  # seconds, for one request
    retries: int = 5
    chat: bool = False  # a prompt's text is one user message
    keep_failures: bool = False  # a failed or refused request gives a generation that says so

    def __post_init__(self) -> None:
        if not 1 <= self.concurrency <= 1024:
            raise UsageError(f"concurrency must be from 1 to 1024, not {self.concurrency}")
        if not 0 < self.timeout <= 86_400:
            raise UsageError(
                f"timeout must be above 0 seconds and within a day, not {self.timeout}"
            )


class Server:
    """`pair`, a local copy of the model, lends its tokenizer where the server speaks only text."""

    def __init__(
        self, url: str, options: ServerOptions | None = None, pair: ModelCopies | None = None
    ) -> None:
        self.options = options = options or ServerOptions()
        self.client = client = Client(
            url, key_variable=options.key_variable, timeout=options.timeout, retries=options.retries
        )
        self.name = client.name
        self.identity = found = identify(client, options.model, pair.name if pair else None)
        self.form = dialects.first_form(found.dialect, found.model, chat=client.wants_chat)
        self.tokenizer = pair.tokenizer if pair else None
        self.replays_seeds = False  # once that is shown, a retry is no fresh draw
        self.in_flight = InFlight()
        self.sent = 0  # generations asked for so far
        self._model = ServedModel(self.tokenizer, pair.eos_token_ids if pair else ())
        self._open, self._closing = 0, Condition()
        self._settled = False
        self._longest_prompt = self._longest_sequence = 0  # of the requests that it has answered
        self._watch = Watch(self)
        self._drafted: int | None = None
        self._tally = DraftTally()

    @property
    def engine(self) -> Engine | None:
        return ENGINES.get(self.form.dialect)

    @property
    def version(self) -> str | None:
        return self.identity.version

    @property
    def capabilities(self) -> Capabilities:
        """Fields that the server refuses outright are left out only after `settle`."""
        grammar = ["grammar"] if dialects.DIALECTS[self.form.dialect].grammar else []
        return Capabilities(
            settings=frozenset([*dialects.setting_fields(self.form), *grammar]),
            seeds="seed" not in self.form.refused,
            batches=True,
            mixed_batches=True,
            context_length=self.identity.context_length,
            slots=self.identity.slots,
            served=True,
        )

    def close(self) -> None:
        self.client.close()

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        """`request.n` generations for each request, in order, however the replies arrive."""
        failures, width = 0, concurrency or self.options.concurrency
        for generations in in_order(self._ask_or_fail, requests, width, before=self.settle):
            if not generations[0].refused:
                failures = failures + 1 if generations[0].failure else 0
            if failures > _MOST_FAILURES_IN_A_ROW:
                raise Failed(generations[0].failure)
            for generation in generations:
                if generation.drafted is not None:
                    self._drafted = (self._drafted or 0) + generation.drafted
                yield self._tally.add(generation)

    def ask(self, request: Request, *, omit: Collection[str] = (), route: str = "") -> Generation:
        """One generation, perhaps without the fields in `omit`, or from another route."""
        self.settle(request)
        return self._ask(request, replace(self.form, route=route or self.form.route), omit)[0]

    def counters(self) -> Counts:
        return read_counters(self.client, self.engine)

    def watch(self) -> Watch:
        """Start a stretch of time, to ask afterwards what the server did in it."""
        return Watch(self)

    def speculation_ran(self) -> bool | None:
        if self._drafted:
            return True
        seen = self._watch.ran()
        return False if seen is None and self._drafted == 0 else seen

    def engine_facts(self) -> EngineFacts:
        """Where no reply counts its drafts, the rate is that of all the server's clients."""
        rate = self._tally.rate
        if rate is None and not (self._open or self.in_flight.lost):  # never wait on a hung server
            gained = self._watch.gained()
            rate = acceptance_rate(gained.drafted, gained.accepted)
        return EngineFacts(self.engine.name if self.engine else None, self.version, rate)

    def wait_until_idle(self) -> None:
        """Let the requests end whose replies nobody waits for."""
        with self._closing:
            self._closing.wait_for(lambda: not self._open, self.options.timeout)

    def tokenise(self, text: str) -> list[int] | None:
        """The ids that the server makes of a prompt, if it has a route that tells."""
        if (word := dialects.DIALECTS[self.form.dialect].tokenise) is None:
            return None
        try:
            answer = self.client.post("/tokenize", word(text, self.form.model))
        except SubjectError:
            return None
        tokens = dig(answer.body, "tokens", kind=list)
        return tokens if tokens and all(type(t) is int and t >= 0 for t in tokens) else None

    def settle(self, request: Request) -> None:
        """Find, with a request for one token, the wording that this server accepts."""
        if self._settled:
            return
        trial = Request(
            request.prompt_token_ids,
            Settings(temperature=0),
            1,
            prompt=request.prompt,
            seed=0,
            top_logprobs=dialects.MOST_ALTERNATIVES,
        )
        chat = self.options.chat and request.prompt_token_ids is None
        form, reply = self._accepted(trial, self.form.dialect, chat)
        if form.dialect == dialects.GENERIC and dig(reply, "timings") is not None:
            form, _ = self._accepted(trial, LLAMA_CPP.name, chat)
            self.identity = with_details(self.client, replace(self.identity, dialect=form.dialect))
            self._watch = Watch(self)
        self.form, self._settled = form, True

    def _accepted(self, trial: Request, dialect: str, chat: bool) -> tuple[Form, Any]:
        first = dialects.first_form(dialect, self.form.model, chat=chat or self.client.wants_chat)
        has_text = trial.prompt is not None or self.tokenizer is not None
        return accepted_form(
            self.client, first, lambda form: self._body(trial, form), has_text=has_text
        )

    def _ask_or_fail(self, request: Request) -> list[Generation]:
        self.client.pause(request.delay)
        try:
            return self._ask(request, self.form)
        except (NoSuchField, Refused, Failed) as error:
            lasting = isinstance(error, Refused) and error.status not in BAD_REQUEST
            if lasting or not self.options.keep_failures:
                raise
            refused = error.name if isinstance(error, NoSuchField) else None
            if isinstance(error, Refused):
                sent = self._model.as_sent(request, self.form, self.options.chat)
                refused = refused_field(sent, self.form, error.reason)
                if refused is None and self._is_too_long(request):
                    refused = CONTEXT_LENGTH
            return [self._unanswered(request, str(error), refused)] * request.n

    def _is_too_long(self, request: Request) -> bool:
        """Whether a refusal in unknown words is for a limit that the server does not state.

        It is if nothing as long has been answered, and the same request is answered when short.
        """
        ids = request.prompt_token_ids or []
        sequence = len(ids) + request.max_new_tokens
        fits = len(ids) <= self._longest_prompt and sequence <= self._longest_sequence
        if fits or sequence < _LEAST_LIMIT or not ids or self.identity.context_length:
            return False
        tokens = max(request.settings.min_new_tokens, 1)
        short = replace(request, prompt_token_ids=ids[-2:], prompt=None, max_new_tokens=tokens)
        try:
            self._ask(short, self.form)
        except (NoSuchField, Refused, Failed):
            return False
        return True

    def _unanswered(self, request: Request, why: str, refused: str | None = None) -> Generation:
        return Generation(
            prompt_token_ids=request.prompt_token_ids,
            prompt=request.prompt,
            settings=self._model.stated(request, self.form),
            failure=why,
            refused=refused,
        )

    def _ask(self, request: Request, form: Form, omit: Collection[str] = ()) -> list[Generation]:
        body = self._body(request, form, omit)
        replies, redraws = self._exchange(request, form.route, body)
        try:
            if odd := [reply for reply in replies or [None] if not is_reply(reply)]:
                raise ValueError(error_in(odd[0]) or "field choices is missing")
            parsed = [each for reply in replies for each in parse_reply(reply, body)]
        except ValueError as error:
            problem = self.client.redact(describe_problem(error))[:300]
            raise Failed(f"{self.name} sent a reply of no known shape: {problem}") from None
        if len(parsed) == 1 < request.n and not request.cancel:  # it ignores the field
            raise NoSuchField("n")
        with self._closing:
            read = len(request.prompt_token_ids or ())
            self._longest_prompt = max(self._longest_prompt, read)
            self._longest_sequence = max(self._longest_sequence, read + request.max_new_tokens)
        known = {
            "prompt": parsed[0].prompt or (None if self.options.chat else request.prompt),
            "redraws": 0 if self.replays_seeds and request.seed is not None else redraws,
        }
        generations = [
            self._model.completed(each.model_copy(update=known), request, form, index)
            for index, each in enumerate(parsed[: request.n])
        ]
        if len(parsed) < request.n and not request.cancel:
            why = f"{self.name} gave {len(parsed)} of the {request.n} outputs asked for"
            return generations + [self._unanswered(request, why)] * (request.n - len(parsed))
        unstarted = generations[0].head(0).model_copy(update={"finish_reason": "cancelled"})
        return generations + [unstarted] * (request.n - len(parsed))

    def _exchange(self, request: Request, route: str, body: Body) -> tuple[list[Any], int]:
        """The whole replies, and how many earlier attempts were lost."""
        with self._closing:
            self._open, self.sent = self._open + 1, self.sent + request.n
        try:
            with self.in_flight.holding(request):
                if request.stream or request.cancel:
                    answer = streams.post(self.client, route, body, cancel=request.cancel)
                else:
                    answer = self.client.post(route, body)
        finally:
            with self._closing:
                self._open -= 1
                self._closing.notify_all()
        return answer.body if isinstance(answer.body, list) else [answer.body], answer.redraws

    def _body(self, request: Request, form: Form, omit: Collection[str] = ()) -> Body:
        return dialects.body_for(self._model.as_sent(request, form, self.options.chat), form, omit)
