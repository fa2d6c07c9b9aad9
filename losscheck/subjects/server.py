"""An OpenAI-compatible server as a source of generations."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from losscheck.errors import SubjectError, UsageError
from losscheck.models.loading import ModelCopies
from losscheck.settings import ORDERS, Settings
from losscheck.subjects import dialects
from losscheck.subjects.dialects import Form
from losscheck.subjects.http import Client, Failed, Refused, TimedOut
from losscheck.subjects.in_flight import InFlight
from losscheck.subjects.replies import error_in, is_reply, parse_reply
from losscheck.subjects.source import Capabilities, Request
from losscheck.subjects.speculation import SpeculationWatch
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation
from losscheck.transcript.records import describe_problem

_NO_SUCH_ROUTE = (404, 405, 501)
_BAD_WORDING = (400, 422)
_MOST_REWORDINGS = 40
_MOST_FAILURES_IN_A_ROW = 5  # beyond this the server is down, not tripping on some outputs


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model: str | None = None  # the server's name for it; by default, the first that it lists
    key_variable: str | None = None
    concurrency: int = 4
    timeout: float = 120.0  # seconds, for one request
    retries: int = 5
    chat: bool = False  # a prompt's text is one user message
    keep_failures: bool = False  # a request that fails for good gives a generation that says so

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
        self.client = Client(
            url, key_variable=options.key_variable, timeout=options.timeout, retries=options.retries
        )
        self.name = self.client.name
        self.replays_seeds = False  # once that is shown, a retry is no fresh draw
        self.form = dialects.recognise(self.client, options.model, pair.name if pair else None)
        self.tokenizer = pair.tokenizer if pair else None
        self._eos = pair.eos_token_ids if pair else ()
        self.in_flight = InFlight()
        self._settled = False
        self._watch = SpeculationWatch(self.client, self.form.dialect)
        self._drafted: int | None = None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            seeds="seed" not in self.form.refused,
            logprobs=self.form.alternatives is not None,
            batches=True,
            mixed_batches=True,
            served=True,
        )

    def close(self) -> None:
        self.client.close()

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        """One generation for each request, in order, however the replies arrive."""
        failures = 0
        for generation in self._in_order(requests, concurrency or self.options.concurrency):
            failures = failures + 1 if generation.failure else 0
            if failures > (_MOST_FAILURES_IN_A_ROW if self.options.keep_failures else 0):
                raise Failed(generation.failure)
            if generation.drafted is not None:
                self._drafted = (self._drafted or 0) + generation.drafted
            yield generation

    def speculation_ran(self) -> bool | None:
        if self._drafted:
            return True
        seen = self._watch.ran()
        return False if seen is None and self._drafted == 0 else seen

    def ask(self, request: Request, *, omit: Collection[str] = (), route: str = "") -> Generation:
        """One generation, perhaps without the fields in `omit`, or from another route."""
        self.settle(request)
        return self._ask(request, replace(self.form, route=route or self.form.route), omit)

    def tokenise(self, text: str) -> list[int] | None:
        """The ids that the server makes of a prompt, if it has a route that tells."""
        if self.form.dialect == dialects.GENERIC:
            return None
        body: dict[str, Any] = {"model": self.form.model, "prompt": text}
        if self.form.dialect == "llama.cpp":
            body = {"content": text, "add_special": True}
        try:
            tokens = self.client.post("/tokenize", body).body["tokens"]
        except (SubjectError, KeyError, TypeError):
            return None
        whole = isinstance(tokens, list) and all(type(t) is int and t >= 0 for t in tokens)
        return tokens if whole and tokens else None

    def _in_order(self, requests: Iterable[Request], width: int) -> Iterator[Generation]:
        pool = ThreadPoolExecutor(width)
        window: deque[Future[Generation]] = deque()
        try:
            for request in requests:
                self.settle(request)
                window.append(pool.submit(self._ask_or_fail, request))
                if len(window) == width:
                    yield window.popleft().result()
            while window:
                yield window.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask_or_fail(self, request: Request) -> Generation:
        try:
            return self._ask(request, self.form)
        except Failed as error:
            return Generation(
                prompt_token_ids=request.prompt_token_ids,
                prompt=request.prompt,
                settings=self._settings(request),
                failure=str(error),
            )

    def _ask(self, request: Request, form: Form, omit: Collection[str] = ()) -> Generation:
        body = self._body(request, form)
        with self.in_flight.holding(request):
            answer = self.client.post(form.route, {k: v for k, v in body.items() if k not in omit})
        try:
            if not is_reply(answer.body):
                raise ValueError(error_in(answer.body) or "field choices is missing")
            generation = parse_reply(answer.body, body)[0]
        except ValueError as error:
            problem = self.client.redact(describe_problem(error))[:300]
            raise SubjectError(f"{self.name} sent a reply of no known shape: {problem}") from None
        known = {
            "prompt": generation.prompt or (None if self.options.chat else request.prompt),
            "settings": self._settings(request),
            "redraws": 0 if self.replays_seeds and request.seed is not None else answer.redraws,
        }
        generation = with_ids(generation.model_copy(update=known), self.tokenizer)
        return generation if request.settings.greedy else self._with_eos(generation, request)

    def _with_eos(self, generation: Generation, request: Request) -> Generation:
        """Put back an EOS that the reply leaves out: without it, EOS would seem never to come."""
        ids, eos = generation.token_ids or [], {*self._eos, *request.settings.eos_token_ids}
        stopped = generation.finish_reason == "stop" and len(ids) < request.max_new_tokens
        if not (stopped and generation.output_is_exact and len(eos) == 1) or request.stop:
            return generation
        return generation if eos & set(ids[-1:]) else generation.plus(*eos)

    def _body(self, request: Request, form: Form) -> dict[str, Any]:
        ids = request.prompt_token_ids
        needs_template = self.options.chat and form.route != dialects.CHAT
        if not form.takes_ids and self.tokenizer and ids and (needs_template or not request.prompt):
            request = replace(request, prompt=self.tokenizer.decode(ids))
        return dialects.body_for(request, form)

    def _settings(self, request: Request) -> dict[str, Any]:
        settings, form = request.settings, self.form
        values = {"temperature": settings.temperature} | settings.active()
        values["max_new_tokens"] = request.max_new_tokens
        own_order = form.dialect in ORDERS and settings.order == Settings().order
        values["order"] = form.dialect if own_order else settings.order
        if request.seed is not None and "seed" not in form.refused:
            values["seed"] = request.seed
        return values | ({"stop": list(request.stop)} if request.stop else {})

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
        chat = self.client.wants_chat or (self.options.chat and request.prompt_token_ids is None)
        form, reply = self._accepted(trial, self.form.dialect, chat)
        if form.dialect == dialects.GENERIC and isinstance(reply, dict) and "timings" in reply:
            form, _ = self._accepted(trial, "llama.cpp", chat)
        self.form, self._settled = form, True

    def _accepted(self, trial: Request, dialect: str, chat: bool) -> tuple[Form, Any]:
        form: Form | None = dialects.first_form(dialect, self.form.model, chat=chat)
        tried: set[Form] = set()
        errors: list[SubjectError] = []
        while form and len(tried) < _MOST_REWORDINGS:
            tried.add(form)
            try:
                return form, self.client.post(form.route, self._body(trial, form)).body
            except (Refused, Failed) as error:
                errors.append(error)
                form = next(
                    (f for f in self._fallbacks(trial, form, error) if f not in tried), None
                )
        told = (e for e in errors if getattr(e, "status", None) not in _NO_SUCH_ROUTE)
        raise next(told, errors[-1])

    def _fallbacks(self, trial: Request, form: Form, error: SubjectError) -> Iterator[Form]:
        has_text = trial.prompt is not None or self.tokenizer is not None
        status = error.status if isinstance(error, Refused) else None
        forms: Iterable[Form | None] = ()
        if status in _NO_SUCH_ROUTE:
            forms = [dialects.next_route(form)]
        elif isinstance(error, Refused) and status in _BAD_WORDING:
            forms = dialects.rewordings(form, self._body(trial, form), error.reason)
        elif status is None and not isinstance(error, TimedOut):  # it may have tripped over the ids
            forms = [replace(form, takes_ids=False)]
        return (form for form in forms if form and (form.takes_ids or has_text))
